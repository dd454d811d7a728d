"""Carries out the steps of a route."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .._errors import LayoutError
from .._views import ints
from .pieces import Message, Piece, dtype_from
from .world import World

#: Waits for a call that has been started, and returns its results.
Pending = Callable[[], list[torch.Tensor]]

_REDUCTIONS: dict[str, tuple[Any, Callable[..., torch.Tensor]]] = {
    "sum": (dist.ReduceOp.SUM, torch.add),
    "avg": (dist.ReduceOp.SUM, torch.add),
    "max": (dist.ReduceOp.MAX, torch.maximum),
    "min": (dist.ReduceOp.MIN, torch.minimum),
    "product": (dist.ReduceOp.PRODUCT, torch.mul),
    "any": (dist.ReduceOp.MAX, torch.logical_or),
    "all": (dist.ReduceOp.MIN, torch.logical_and),
}


class Step:
    """One collective, or one local change."""

    def __init__(self, message: Message, world: World, device: torch.device) -> None:
        self.world, self.device = world, device
        self.kind: str = message["kind"]
        self.reduce: str = message["reduce"]
        self.number: float = message["number"]
        self.group = tuple(message["group"])
        self.dtype, self.shape = dtype_from(message["dtype"]), ints(message["shape"])
        self.sends = {piece["peer"]: Piece.of(piece["dims"]) for piece in message["sends"]}
        self.receives = {piece["peer"]: Piece.of(piece["dims"]) for piece in message["receives"]}
        if -1 in self.shape:
            raise LayoutError("a tensor whose shape depends on data cannot pass between stages; split the pipeline elsewhere")

    @property
    def is_plain_collective(self) -> bool:
        """Whether `start` can run it."""
        return bool(self.group) and self.kind != "weigh" and not (self.kind == "all_reduce" and self.receives)

    @functools.cached_property
    def is_even(self) -> bool:
        """Whether this is a gather or a scatter of equal shards. All ranks of the group find the same."""
        pieces = [*self.sends.values(), *self.receives.values()]
        if self.kind not in ("all_gather", "reduce_scatter") or len(pieces) != 2 * len(self.group):
            return False
        same_source = self.kind == "reduce_scatter" or len({piece.dims for piece in self.sends.values()}) == 1
        return same_source and len({piece.size for piece in pieces}) == 1

    def run(self, tensor: torch.Tensor | None, direction: str, term: torch.Tensor | None = None) -> torch.Tensor:
        """Returns the result, and leaves the tensor as it is. `term` is what a step that weighs needs of the forward pass."""
        if self.kind == "send":
            return self._send(tensor, direction)
        assert tensor is not None
        if self.kind == "weigh":
            assert term is not None
            return tensor * self._derivative(term)
        if self.is_plain_collective:
            return start([self], [tensor])()[0]
        if self.kind == "all_reduce":
            result, piece = tensor.clone(), self.receives[self.world.rank]
            piece.put(result, _all_reduce([self], [piece.take(tensor)])()[0])
            return result
        return self._change(tensor)

    def _change(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.kind == "copy":
            return tensor.clone()
        if self.kind == "scale":
            return tensor * self.number
        kept = self.sends.get(self.world.rank)
        if kept and kept.shape == self.shape:
            return kept.take(tensor)
        result = tensor.new_full(self.shape, self.number)
        if kept:
            self.receives[self.world.rank].put(result, kept.take(tensor))
        return result

    def _send(self, tensor: torch.Tensor | None, direction: str) -> torch.Tensor:
        rank = self.world.rank
        for peer, piece in self.sends.items():
            assert tensor is not None
            if peer != rank:
                # The copy lets later ops write into the tensor while the send waits for its peer.
                data = piece.take(tensor).to(self.dtype, copy=True, memory_format=torch.contiguous_format)
                self.world.send(as_bytes(data), peer, direction)
        if tensor is not None and self.receives.keys() <= {rank} and tensor.shape == self.shape:
            return tensor
        result = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        for peer, piece in self.receives.items():
            if peer == rank:
                assert tensor is not None
                piece.put(result, self.sends[rank].take(tensor))
                continue
            data = result if piece.shape == self.shape else result.new_empty(piece.shape)
            dist.recv(as_bytes(data), peer, self.world.link(peer, rank, direction))
            if data is not result:
                piece.put(result, data)
        return result

    def _derivative(self, term: torch.Tensor) -> torch.Tensor:
        """Returns that of the group's maximum, minimum or product, for this rank's term."""
        terms = term.new_empty((len(self.group), *term.shape))
        dist.all_gather_into_tensor(terms.view(-1), term.reshape(-1).contiguous(), self.world.group(self.group))
        own = self.group.index(self.world.rank)
        if self.reduce == "product":
            terms[own] = 1
            return terms.prod(0)
        winners = terms == (terms.amax(0) if self.reduce == "max" else terms.amin(0))
        return (winners[own] / winners.sum(0)).to(term.dtype)


def start(steps: Sequence[Step], tensors: Sequence[torch.Tensor]) -> Pending:
    """Starts one call for some collectives of one kind and group. The results have memory of their own."""
    if steps[0].kind == "all_reduce":
        return _all_reduce(steps, tensors)
    if has_own_kernels(tensors[0].device) and all(step.is_even for step in steps):
        return _all_gather(steps, tensors) if steps[0].kind == "all_gather" else _reduce_scatter(steps, tensors)
    return _exchange(steps, tensors)


def has_own_kernels(device: torch.device) -> bool:
    """Whether the back end's collectives beat an exchange. gloo's take more rounds, and its reduce-scatter twice the bytes."""
    return device.type != "cpu"


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a dense tensor's memory, since no back end moves every type."""
    return tensor.view(-1).view(torch.uint8) if tensor.numel() else tensor.new_empty(0, dtype=torch.uint8)


def _join(tensors: Sequence[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
    """Returns the elements of some tensors end to end, in new memory."""
    if len(tensors) == 1:
        return tensors[0].clone(memory_format=torch.contiguous_format).view(-1)
    return torch.cat([tensor.reshape(-1) for tensor in tensors]) if tensors else like.new_empty(0)


def _parts(flat: torch.Tensor, shapes: Sequence[Sequence[int]]) -> list[torch.Tensor]:
    return [part.view(shape) for part, shape in zip(flat.split([math.prod(shape) for shape in shapes]), shapes, strict=True)]


def _averaged(step: Step, total: torch.Tensor) -> torch.Tensor:
    return total.div_(len(step.group)) if step.reduce == "avg" else total


def _all_reduce(steps: Sequence[Step], tensors: Sequence[torch.Tensor]) -> Pending:
    first, flat, shapes = steps[0], _join(tensors, tensors[0]), [tensor.shape for tensor in tensors]
    (op, combine), group, theirs = _REDUCTIONS[first.reduce], first.world.group(first.group), None
    if len(first.group) == 2 and not has_own_kernels(flat.device):
        # Two ranks that swap their terms move the same bytes as a ring, in one round.
        theirs, sizes = torch.empty_like(flat), [0 if rank == first.world.rank else flat.nbytes for rank in first.group]
        work = dist.all_to_all_single(as_bytes(theirs), as_bytes(flat), sizes, sizes, group, async_op=True)
    else:
        work = dist.all_reduce(as_bytes(flat) if flat.dtype == torch.bool else flat, op, group, async_op=True)

    def finish() -> list[torch.Tensor]:
        work.wait()
        if theirs is not None:
            combine(flat, theirs, out=flat)
        return _parts(_averaged(first, flat), shapes)

    return finish


def _all_gather(steps: Sequence[Step], tensors: Sequence[torch.Tensor]) -> Pending:
    first, own = steps[0], _join(tensors, tensors[0])
    flat = own.new_empty(len(first.group) * len(own))
    work = dist.all_gather_into_tensor(as_bytes(flat), as_bytes(own), first.world.group(first.group), async_op=True)

    def finish() -> list[torch.Tensor]:
        work.wait()
        results = [flat.new_empty(step.shape) for step in steps]
        slots = [(step.receives[peer], result) for peer in first.group for step, result in zip(steps, results, strict=True)]
        for (piece, result), part in zip(slots, flat.split([piece.size for piece, _ in slots]), strict=True):
            piece.put(result, part)
        return results

    return finish


def _reduce_scatter(steps: Sequence[Step], tensors: Sequence[torch.Tensor]) -> Pending:
    first = steps[0]
    terms = _join([step.sends[peer].take(tensor) for peer in first.group for step, tensor in zip(steps, tensors, strict=True)], tensors[0])
    flat = terms.new_empty(len(terms) // len(first.group))
    data = (as_bytes(flat), as_bytes(terms)) if flat.dtype == torch.bool else (flat, terms)
    work = dist.reduce_scatter_tensor(*data, _REDUCTIONS[first.reduce][0], first.world.group(first.group), async_op=True)

    def finish() -> list[torch.Tensor]:
        work.wait()
        return _parts(_averaged(first, flat), [step.shape for step in steps])

    return finish


def _exchange(steps: Sequence[Step], tensors: Sequence[torch.Tensor]) -> Pending:
    """Sends every piece in one all-to-all, which may be uneven and have empty parts."""
    first, rank, like = steps[0], steps[0].world.rank, tensors[0]
    outgoing, sent, received = [], [], []
    for peer in first.group:
        going = [step.sends[peer].take(t) for step, t in zip(steps, tensors, strict=True) if peer != rank and peer in step.sends]
        outgoing += going
        sent.append(like.itemsize * sum(part.numel() for part in going))
        received.append(like.itemsize * sum(step.receives[peer].size for step in steps if peer != rank and peer in step.receives))
    flat = like.new_empty(sum(received) // like.itemsize)
    group = first.world.group(first.group)
    work = dist.all_to_all_single(as_bytes(flat), as_bytes(_join(outgoing, like)), received, sent, group, async_op=True)
    results = [like.new_empty(step.shape) for step in steps]
    for step, tensor, result in zip(steps, tensors, results, strict=True):
        if rank in step.sends:
            step.receives[rank].put(result, step.sends[rank].take(tensor))

    def finish() -> list[torch.Tensor]:
        work.wait()
        slots = [
            (step.receives[peer], result)
            for peer in first.group
            for step, result in zip(steps, results, strict=True)
            if peer != rank and peer in step.receives
        ]
        for (piece, result), part in zip(slots, flat.split([piece.size for piece, _ in slots]) if slots else (), strict=True):
            if first.kind == "reduce_scatter":
                _REDUCTIONS[first.reduce][1](result, part.view(result.shape), out=result)
            else:
                piece.put(result, part)
        return [_averaged(first, result) for result in results]

    return finish
