"""The weights that FSDP gathers: buckets that are fetched ahead, and memory that is freed between the two passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from . import steps
from .moves import Frame, Move, start_all, start_backward
from .node import Node, in_backward_pass
from .steps import Pending


@dataclass
class Fetch:
    """A bucket of weights on its way, or in the backward pass their gradients."""

    moves: Sequence[Move]
    pending: Callable[[], Sequence[Any]] | None
    #: Which of them need a gradient.
    trained: Sequence[bool]

    def finish(self) -> Sequence[Any]:
        pending, self.pending = self.pending, None
        assert pending
        return pending()


class _FetchStarted(Node):
    @staticmethod
    def forward(ctx: Any, fetch: Fetch, *shards: torch.Tensor) -> torch.Tensor:
        ctx.fetch = fetch
        return shards[0].new_empty(0)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, token: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.fetch.finish()


class _FetchFinished(Node):
    @staticmethod
    def forward(ctx: Any, fetch: Fetch, token: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.fetch = fetch
        ctx.set_materialize_grads(False)
        weights = tuple(weight.data for weight in fetch.finish())
        ctx.mark_non_differentiable(*[weight for weight, trained in zip(weights, fetch.trained, strict=True) if not trained])
        return weights

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[None, None]:
        ctx.fetch.pending = start_backward(ctx.fetch.moves, gradients, [None] * len(gradients))
        return None, None


def start_fetch(moves: Sequence[Move], *shards: torch.Tensor) -> tuple[Fetch, torch.Tensor | None]:
    """Starts to gather a bucket. The backward pass waits here for its gradients, which it sends off at `finish_fetch`."""
    trained = [
        move.backward is not None and shard.requires_grad and torch.is_grad_enabled() for move, shard in zip(moves, shards, strict=True)
    ]
    fetch = Fetch(moves, steps.start([move.route[0] for move in moves], [shard.detach() for shard in shards]), trained)
    return fetch, _FetchStarted.record(fetch, *shards) if any(trained) else None


def finish_fetch(fetch: Fetch, token: torch.Tensor | None) -> Sequence[torch.Tensor]:
    weights: Sequence[torch.Tensor] = fetch.finish() if token is None else _FetchFinished.record(fetch, token)
    return weights


class _Freed:
    """Gathered weights whose memory has been given back, although autograd still has the tensors. One call fills them again."""

    def __init__(self, earlier: _Freed | None) -> None:
        #: The bucket that the backward pass needs next.
        self._earlier = earlier
        self._moves: list[Move] = []
        self._shards: list[torch.Tensor] = []
        self._weights: list[tuple[torch.Tensor, int]] = []
        self._pending: Pending | None = None

    def free(self, move: Move, shard: torch.Tensor, weight: torch.Tensor) -> None:
        self._moves.append(move)
        self._shards.append(shard.detach())
        self._weights.append((weight.data, weight.untyped_storage().nbytes()))
        weight.untyped_storage().resize_(0)

    def _start(self) -> Pending:
        self._pending = self._pending or start_all([m.route for m in self._moves], [m.regather_bucket for m in self._moves], self._shards)
        return self._pending

    def fill(self) -> None:
        if not self._weights:
            return
        pending = self._start()
        if self._earlier and self._earlier._weights:
            self._earlier._start()
        for (weight, size), gathered in zip(self._weights, pending(), strict=True):
            weight.untyped_storage().resize_(size)
            weight.copy_(gathered)
        # From here on only autograd refers to each weight, and lets go of it after its op.
        self._weights, self._pending = [], None


class _Regather(Node):
    """Stands behind an op whose gathered weights have been freed, and fills them again before its backward pass."""

    @staticmethod
    def forward(ctx: Any, buckets: list[_Freed], *outputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.buckets = buckets
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        for bucket in ctx.buckets:
            bucket.fill()
        return None, *gradients


def free_gathered(moves: Sequence[Move], frame: Frame, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Frees the weights that were gathered for an op. It takes the moves' inputs and results, then the op's outputs, and returns those."""
    shards, weights, outputs = tensors[: len(moves)], tensors[len(moves) : 2 * len(moves)], list(tensors[2 * len(moves) :])
    differentiated = [i for i, output in enumerate(outputs) if output.requires_grad]
    if not differentiated or in_backward_pass():
        return tuple(outputs)
    buckets = []
    for move, shard, weight in zip(moves, shards, weights, strict=True):
        if any(output.untyped_storage() is weight.untyped_storage() for output in outputs):
            continue  # an op with no rule may return a view
        if move.regather_bucket and move.regather_bucket not in frame.freed:
            frame.freed[move.regather_bucket] = _Freed(next(reversed(frame.freed.values()), None))
        buckets.append(frame.freed.get(move.regather_bucket) or _Freed(None))
        buckets[-1].free(move, shard, weight)
    for i, output in zip(differentiated, _Regather.record(buckets, *[outputs[i] for i in differentiated]), strict=True):
        outputs[i] = output
    return tuple(outputs)
