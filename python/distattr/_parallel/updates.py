"""Takes parameters to the program, and their gradients back, summed over the ranks that have a term of each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .moves import Move, start_all
from .node import Node
from .steps import Pending
from .world import World


@dataclass(frozen=True)
class Update:
    #: The parameter's name in the program.
    value: str
    move: Move
    #: Whether other stages hold the parameter too.
    across_stages: bool


def in_buckets(updates: Sequence[Update]) -> list[list[Update]]:
    """Returns the updates whose gradients are reduced together, in the order in which those are ready."""
    buckets: dict[int | str, list[Update]] = {}
    for update in updates:
        buckets.setdefault(update.move.backward_bucket or update.value, []).append(update)
    return list(buckets.values())


class Reductions:
    """The parameters of one call.

    Each bucket's reduction starts as soon as the backward pass has its gradients, and all are waited for at the end.
    """

    def __init__(self, world: World, updates: Sequence[Update], parameters: Mapping[str, torch.Tensor], pipelined: bool) -> None:
        """`parameters` holds, by value, the part of each that this rank updates."""
        with torch.no_grad():
            parts = [parameters[update.value] for update in updates]
            whole = start_all([update.move.route for update in updates], [update.move.bucket for update in updates], parts)()
        self._values = {update.value: tensor.detach() for update, tensor in zip(updates, whole, strict=True)}
        trained = [update.value for update in updates if parameters[update.value].requires_grad and torch.is_grad_enabled()]
        self._trained = set(trained)
        self._started = _Started(world, trained)
        #: An empty tensor whose gradient is the last to be taken, or None without autograd.
        self.anchor: torch.Tensor | None = None
        if trained or pipelined and torch.is_grad_enabled():
            root = torch.empty(0, device=world.device, requires_grad=True)
            self.anchor = _Finish.record(self._started, root, *[parameters[value] for value in trained])

    def enter(self, bucket: Sequence[Update]) -> tuple[torch.Tensor, ...]:
        """Returns a bucket's parameters as the program reads them. Call it as late as can be: that is how early their reduction starts."""
        values = {update.value: self._values.pop(update.value) for update in bucket}
        trained = [update for update in bucket if update.value in self._trained]
        if trained:
            entered = _Start.record(self._started, trained, [values[update.value] for update in trained], self.anchor)
            values.update(zip([update.value for update in trained], entered, strict=True))
        return tuple(values.values())


class _Started:
    """The reductions that a backward pass has started."""

    def __init__(self, world: World, values: Sequence[str]) -> None:
        self.world, self.values = world, values
        self.calls: list[tuple[list[str | None], Pending]] = []

    def finish(self) -> list[torch.Tensor | None]:
        calls, self.calls = self.calls, []
        gradients = {value: gradient for values, pending in calls for value, gradient in zip(values, pending(), strict=True)}
        self.world.flush()
        return [gradients.get(value) for value in self.values]


class _Start(Node):
    @staticmethod
    def forward(ctx: Any, started: _Started, updates: list[Update], values: list[torch.Tensor], anchor: torch.Tensor) -> Any:
        ctx.started, ctx.updates = started, updates
        ctx.types = [(value.shape, value.dtype, value.device) for value in values]
        ctx.set_materialize_grads(False)
        return tuple(value.detach() for value in values)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[None, ...]:
        terms = [
            torch.zeros(shape, dtype=dtype, device=device) if gradient is None else gradient
            for gradient, (shape, dtype, device) in zip(gradients, ctx.types, strict=True)
        ]
        moves = [update.move for update in ctx.updates]
        pending = start_all([move.backward for move in moves], [move.backward_bucket for move in moves], terms)
        # A parameter that the loss did not reach keeps no gradient, unless another stage may have given it one.
        reached = [gradient is not None or update.across_stages for update, gradient in zip(ctx.updates, gradients, strict=True)]
        ctx.started.calls.append(([update.value if used else None for update, used in zip(ctx.updates, reached, strict=True)], pending))
        return None, None, None, None


class _Finish(Node):
    @staticmethod
    def forward(ctx: Any, started: _Started, root: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        ctx.started = started
        return root.new_empty(0)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, token: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *ctx.started.finish()
