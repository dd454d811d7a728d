"""Sends rows to the ranks of their routed experts, and back. A row is one token on its way to one expert."""

from __future__ import annotations

import copy
import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from .code import Call, uncompiled
from .moves import Move, move_all
from .node import Node
from .pieces import Message, Piece, indexes, ranges_from
from .program import RankProgram
from .steps import Step, as_bytes
from .world import World


@dataclass(frozen=True)
class Shuffle:
    """One all-to-all of rows. A rank's own rows do not travel."""

    #: The rows in the order in which they leave, and then those that stay.
    leaving: torch.Tensor
    sent: list[int]
    received: list[int]
    #: For each row of the result, its place among those that arrive and then those that stayed.
    arriving: torch.Tensor
    group: dist.ProcessGroup

    def reverse(self) -> Shuffle:
        return Shuffle(_inverse(self.arriving), self.received, self.sent, _inverse(self.leaving), self.group)

    def run(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        rows = tensor.movedim(dim, 0).index_select(0, self.leaving).contiguous()
        going, coming = sum(self.sent), sum(self.received)
        result = rows.new_empty((len(self.arriving), *rows.shape[1:]))
        width = rows.itemsize * rows.shape[1:].numel()
        received, sent = ([width * count for count in counts] for counts in (self.received, self.sent))
        dist.all_to_all_single(as_bytes(result[:coming]), as_bytes(rows[:going]), received, sent, self.group)
        result[coming:] = rows[going:]
        return result.index_select(0, self.arriving).movedim(0, dim)


def _inverse(order: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


@dataclass(frozen=True)
class Routing:
    """Where one call's rows go."""

    out: Shuffle
    back: Shuffle

    @property
    def rows(self) -> int:
        """The number that the rank's experts get."""
        return len(self.out.arriving)


class Router:
    """Works out a routing, for which the ranks tell each other how many rows they have for each expert."""

    def __init__(self, message: Message, world: World, dtype: torch.dtype, device: torch.device) -> None:
        self._world, self._dtype, self._group = world, dtype, tuple(sorted(message["group"]))
        self._sorted, self._experts = message["sorted"], int(message["experts"])
        self._rows = int(message["rows"])
        self._own = self._group.index(world.rank)
        listed = [message["group"].index(peer) for peer in self._group]
        held = [indexes(ranges_from(message["held"][place]["ranges"]), device) for place in listed]
        # Having no expert counts as having one more, which the last one's rank holds.
        none = torch.tensor([self._experts], device=device)
        self._own_experts = len(held[self._own])
        held = [torch.cat([experts, none]) if self._experts - 1 in experts else experts for experts in held]
        # Rows arrive from the other ranks in the order of their ids, and then from this one.
        self._sources = torch.tensor([*listed[: self._own], *listed[self._own + 1 :], listed[self._own]], device=device)
        self._held = [len(experts) for experts in held]
        # Rows leave in the order of their experts' turns. The rank's own experts come last.
        in_turn = [*held[: self._own], *held[self._own + 1 :], held[self._own]]
        self._turns = _inverse(torch.cat(in_turn))

    def route(self, key: torch.Tensor) -> tuple[torch.Tensor, Routing]:
        """Returns where the rows of each of the rank's experts end, and the routing."""
        if self._sorted:
            experts = torch.searchsorted(key, torch.arange(self._rows, dtype=key.dtype, device=key.device), right=True)
        else:
            experts = torch.arange(self._experts, device=key.device)[key]
        turns = self._turns[experts]
        counts = torch.bincount(turns, minlength=self._experts + 1).to(self._dtype)
        own, others = self._held[self._own], len(self._group) - 1
        per_peer = [0 if peer == self._own else held for peer, held in enumerate(self._held)]
        theirs = counts.new_empty((others, own))
        group = self._world.group(self._group)
        dist.all_to_all_single(theirs.view(-1), counts[: sum(per_peer)], [own * bool(held) for held in per_peer], per_peer, group)

        on_host, mine = counts.cpu(), counts[sum(per_peer) :]
        sent = [int(part.sum()) for part in on_host[: sum(per_peer)].split(per_peer)]
        received = theirs.sum(1).tolist()
        received.insert(self._own, 0)
        # The rows arrive rank by rank, and are wanted expert by expert.
        places = torch.arange(own, device=key.device) * (others + 1) + self._sources[:, None]
        arriving = places.view(-1).repeat_interleave(torch.cat([theirs.view(-1), mine]).long()).argsort(stable=True)
        out = Shuffle(turns.argsort(stable=True), sent, received, arriving, group)
        return (theirs.sum(0) + mine)[: self._own_experts].cumsum(0).to(self._dtype), Routing(out, out.reverse())


class _Exchange(Node):
    @staticmethod
    def forward(ctx: Any, there: Shuffle, back: Shuffle, dim: int, tensor: torch.Tensor) -> torch.Tensor:
        ctx.back, ctx.dim = back, dim
        return there.run(tensor, dim).data  # no view, so that an op may write into it

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, None, ctx.back.run(gradient, ctx.dim)


def _key_of(routing: str) -> Hashable:
    return Routing, routing


def call_of(instruction: Message, program: RankProgram) -> Call:
    """Returns the call of a routing or an exchange."""
    if message := instruction.get("routing"):
        router = Router(message, program.world, program.type_of(message["output"]).dtype, program.device)
        return Call(uncompiled(router.route), [message["input"]], [message["output"], _key_of(message["output"])])
    message = instruction["exchange"]
    return Call(uncompiled(functools.partial(_exchange, message)), [_key_of(message["routing"]), message["input"]], [message["output"]])


def _exchange(message: Message, routing: Routing, tensor: torch.Tensor) -> tuple[torch.Tensor]:
    there, back = (routing.back, routing.out) if message["home"] else (routing.out, routing.back)
    differentiated = message.get("backwardRecvBytes") is not None
    return (_Exchange.record(there, back, message["dim"], tensor if differentiated else tensor.detach()),)


def counting(sizes: int | list[int], routing: str, key: Hashable) -> Call:
    """Returns a call that gives a size, or a list of sizes, with the number of a routing's rows in place of -1."""

    def call(found: Routing) -> tuple[int | list[int]]:
        return ([found.rows if size == -1 else size for size in sizes] if isinstance(sizes, list) else found.rows,)

    return Call(uncompiled(call), [_key_of(routing)], [key])


def move_rows(move: Move, dim: int, tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Moves a tensor whose rows are with their experts."""
    return move_all([_stretched(move, dim, tensor.shape[dim])], tensor)


def _stretched(move: Move, dim: int, rows: int) -> Move:
    """Returns a move for a tensor that has so many rows along a dim."""

    def piece(old: Piece) -> Piece:
        return Piece([((0, rows),) if d == dim else ranges for d, ranges in enumerate(old.dims)])

    def route(steps: Sequence[Step]) -> list[Step]:
        copies = [copy.copy(step) for step in steps]
        for step in copies:
            step.shape = (*step.shape[:dim], rows, *step.shape[dim + 1 :])
            step.sends, step.receives = ({peer: piece(old) for peer, old in pieces.items()} for pieces in (step.sends, step.receives))
        return copies

    return replace(move, route=route(move.route), backward=None if move.backward is None else route(move.backward))
