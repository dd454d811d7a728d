"""Moves as nodes of autograd's graph.

Autograd runs its nodes in the reverse of the order in which they were made. All ranks make
the same ones, whatever their shards hold, so their backward collectives meet.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from . import steps
from .node import Node
from .pieces import Message
from .steps import Pending, Step

Route = Sequence[Step]


@dataclass(frozen=True)
class Move:
    route: Route
    #: None if no gradient passes.
    backward: Route | None
    bucket: int = 0
    backward_bucket: int = 0
    regather_bucket: int = 0

    @staticmethod
    def of(message: Message, routes: Sequence[Route]) -> Move:
        backward = None if message.get("backward") is None else routes[message["backward"]]
        return Move(routes[message["route"]], backward, message["bucket"], message["backwardBucket"], message["regatherBucket"])


@dataclass
class Frame:
    """What one run of the instructions needs besides their values."""

    #: Differs between calls and microbatches, and is the same on all ranks.
    seed: int
    #: An empty tensor that needs a gradient, or None if there will be no backward pass.
    anchor: torch.Tensor | None
    #: Empty tensors through which the backward pass reaches every message between stages.
    tokens: list[torch.Tensor] = field(default_factory=list)
    #: The weight of the labels of each mean loss, by its op's name.
    weights: dict[str, torch.Tensor] = field(default_factory=dict)
    #: By bucket, the weights that the backward pass has to gather again.
    freed: dict[int, Any] = field(default_factory=dict)


def follow(route: Route, tensor: torch.Tensor | None, direction: str = "forward", term: torch.Tensor | None = None) -> torch.Tensor:
    """Takes a tensor along a route. On a rank that only sends, the result means nothing."""
    for step in route:
        tensor = step.run(tensor, direction, term)
    assert tensor is not None
    return tensor


def as_summed(route: Route, gradient: torch.Tensor) -> torch.Tensor:
    """Returns a gradient in the dtype of its backward route, which `precision.reduce` may have changed."""
    return gradient.to(route[0].dtype) if route else gradient


def start_all(routes: Sequence[Route], buckets: Sequence[int], tensors: Sequence[torch.Tensor]) -> Pending:
    """Starts some routes. Those of one bucket are one call, and a single collective is not waited for."""
    calls: list[tuple[list[int], Pending]] = []
    alone = itertools.count(-1, -1)
    members: dict[int, list[int]] = {}
    for i, bucket in enumerate(buckets):
        members.setdefault(bucket or next(alone), []).append(i)
    for indexes in members.values():
        route = routes[indexes[0]]
        if len(route) == 1 and route[0].is_plain_collective:
            calls.append((indexes, steps.start([routes[i][0] for i in indexes], [tensors[i] for i in indexes])))
        else:
            calls.append((indexes, [follow(route, tensors[indexes[0]])].copy))

    def finish() -> list[torch.Tensor]:
        results = {i: result for indexes, pending in calls for i, result in zip(indexes, pending(), strict=True)}
        return [results[i] for i in range(len(routes))]

    return finish


def _own(route: Route, result: torch.Tensor) -> torch.Tensor:
    """Returns a result as a tensor that is no view, so that an op may write into it.

    The results of one call lie side by side, but a write into one must not count as a change of the others.
    """
    return result.data if route and route[-1].group else result.detach()


class _Moves(Node):
    """The moves of one bucket, or a single move."""

    @staticmethod
    def forward(ctx: Any, moves: Sequence[Move], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.moves = moves
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[t if _weighs(move) else None for move, t in zip(moves, tensors, strict=True)])
        results = _forward(moves, tensors)
        needed = ctx.needs_input_grad[1:]
        ctx.mark_non_differentiable(*[r for move, r, n in zip(moves, results, needed, strict=True) if move.backward is None or not n])
        return results

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, *start_backward(ctx.moves, gradients, ctx.saved_tensors)()


def start_backward(
    moves: Sequence[Move], gradients: Sequence[torch.Tensor | None], terms: Sequence[torch.Tensor | None]
) -> Callable[[], list[torch.Tensor | None]]:
    """Starts the backward routes of some moves, last first. Those in a bucket are not waited for."""
    results: list[torch.Tensor | None] = [None] * len(moves)
    fused: dict[int, tuple[Route, torch.Tensor]] = {}
    for i, (move, gradient, term) in reversed(list(enumerate(zip(moves, gradients, terms, strict=True)))):
        if gradient is None or move.backward is None:
            continue
        gradient = as_summed(move.backward, gradient)
        if move.backward_bucket:
            fused[i] = move.backward, gradient
        else:
            results[i] = follow(move.backward, gradient, "backward", term)
    indexes = list(fused)
    pending = start_all([route for route, _ in fused.values()], [moves[i].backward_bucket for i in fused], [g for _, g in fused.values()])

    def finish() -> list[torch.Tensor | None]:
        for i, result in zip(indexes, pending(), strict=True):
            results[i] = result
        return results

    return finish


def _weighs(move: Move) -> bool:
    return any(step.kind == "weigh" for step in move.backward or ())


def _forward(moves: Sequence[Move], tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """Makes the moves of one bucket, or a single move, without autograd."""
    if len(moves) == 1:
        return (_own(moves[0].route, follow(moves[0].route, tensors[0])),)
    results = steps.start([move.route[0] for move in moves], tensors)()
    return tuple(result.data for result in results)


def move_all(moves: Sequence[Move], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Makes the moves of one bucket, or a single move, within a stage."""
    if torch.is_grad_enabled() and any(move.backward is not None and t.requires_grad for move, t in zip(moves, tensors, strict=True)):
        results: tuple[torch.Tensor, ...] = _Moves.record(moves, *tensors)
        return results
    return _forward(moves, [tensor.detach() for tensor in tensors])


class _Send(Node):
    @staticmethod
    def forward(ctx: Any, move: Move, anchor: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        ctx.move = move
        ctx.save_for_backward(tensor if _weighs(move) else None)
        follow(move.route, tensor)
        return anchor.new_empty(0)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, token: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, token, follow(ctx.move.backward, None, "backward", *ctx.saved_tensors)


class _Receive(Node):
    @staticmethod
    def forward(ctx: Any, move: Move, anchor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.move = move
        return follow(move.route, None).detach(), anchor.new_empty(0)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor, token: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        follow(ctx.move.backward, as_summed(ctx.move.backward, gradient), "backward")
        return None, token


def send(move: Move, frame: Frame, tensor: torch.Tensor) -> tuple[()]:
    """Sends a tensor to a later stage. If the plan has a gradient come back, it is waited for whether or not it is needed."""
    if move.backward is None or frame.anchor is None:
        follow(move.route, tensor.detach())
    else:
        frame.tokens.append(_Send.record(move, frame.anchor, tensor))
    return ()


def receive(move: Move, frame: Frame) -> tuple[torch.Tensor]:
    if move.backward is None or frame.anchor is None:
        return (follow(move.route, None),)
    tensor, token = _Receive.record(move, frame.anchor)
    frame.tokens.append(token)
    return (tensor,)
