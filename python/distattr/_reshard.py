"""Carries out a transfer list over torch.distributed.

All ranks go through the same rounds. In a round each sends one message to, and
gets one from, each of its peers; both ends know the contents from the list.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _boxes, _combine, _float4, _placements, _state
from ._attach import Attachment
from ._client import Client
from ._errors import LayoutError, NotFound
from ._group import Group
from ._views import Ref, TensorView, as_ref, ints

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup


class _Box(NamedTuple):
    """One transfer, between ranks of the group. Offsets are in the target's dims."""

    sender: int
    receiver: int
    shape: tuple[int, ...]
    from_offset: tuple[int, ...]
    to_offset: tuple[int, ...]
    #: Where it lies along the source's dims that the target lacks, as when a stack is taken apart.
    plane: tuple[int, ...]


@dataclass
class _Entry:
    """The boxes that this rank sends or receives to fill one tensor from one source."""

    tensor: str
    boxes: list[_Box]
    #: This rank's shards, where it has a part in them. The source has the planes' dims, and then the target's.
    source: torch.Tensor | None
    target: torch.Tensor | None
    wire: torch.dtype
    reduce: str

    def scratch(self, level: int) -> int:
        """Returns the bytes that the largest of 2**level slices needs."""
        staged = (box for box in self.boxes if box.sender != box.receiver or self.reduce)
        return sum(math.prod(_slice(box, level, 0).shape) for box in staged) * self.wire.itemsize

    def read(self, box: _Box) -> torch.Tensor:
        assert self.source is not None
        return _window(self.source[box.plane], box.from_offset, box.shape)


def reshard(
    state: _state.State | None,
    src: str | Ref,
    dst: str | Ref,
    out: _state.State | None = None,
    *,
    client: Client | None = None,
    group: ProcessGroup | None = None,
    process_id: int | None = None,
    max_scratch: int = 256 << 20,
) -> dict[str, torch.Tensor]:
    """Moves weights from the layout of program `src` to that of `dst`, through the latter's `sources`.

    Every rank of `group` calls this. `state` has the rank's shards of `src`, as
    tensors or DTensors, or is None if it has none. The result has the shards of
    `dst` that were filled: those of `out` if it is given, or else new tensors.
    Messages take at most `max_scratch` bytes of a rank's memory at a time.
    `process_id` is the rank's id in the two plans, by default its global rank.

    Both may be nested as for `publish`, but the result is flat. It has a tied
    weight under each of its names. An attachment is filled as one update.

    All is checked before anything moves, and a fault on one rank raises on all.
    When this returns, no copy is still queued on a GPU.
    """
    import torch

    ranks = Group(group)
    me = ranks.global_rank if process_id is None else process_id
    asked = as_ref(src), as_ref(dst)
    service = ranks.together(lambda: client or Client())

    def resolve() -> list[int]:
        return [int(service.call("GetPlan", **ref._asdict())["version"]) if ranks.rank == 0 else 0 for ref in asked]

    # One rank settles the versions, in case one is activated meanwhile.
    versions = ranks.largest(ranks.together(resolve))
    ids, requests, caps = zip(*ranks.gather([me, asked, max_scratch]), strict=True)
    if len(set(ids)) < len(ids) or any(request != requests[0] for request in requests):
        raise LayoutError(f"the ranks must have distinct process ids and name the same programs, not {ids[:16]} and {requests[:2]}")
    old, new = (Ref(ref.name, version) for ref, version in zip(asked, versions, strict=True))
    job = ranks.together(lambda: _Job(ranks, {process: rank for rank, process in enumerate(ids)}, me, state, out))
    ranks.together(lambda: job.prepare(service, old, new))
    rounds = job.rounds(min(caps))
    # Unlike no_grad, inference mode may also write to the tensors that an inference engine made.
    with out.updating() if isinstance(out, Attachment) else contextlib.nullcontext(), torch.inference_mode():
        for pieces in rounds:
            job.exchange(pieces)
        job.finish()
    return job.filled


def _tensors(state: _state.State) -> dict[str, torch.Tensor]:
    import torch

    return {name: leaf.value for name, leaf in _state.leaves(state).items() if isinstance(leaf.value, torch.Tensor)}


def _slice(box: _Box, level: int, index: int) -> _Box:
    """Returns one of 2**level slices of a box. The first is the largest, and others may be empty."""
    if level == 0:
        return box
    shape, start, most = list(box.shape), [0] * len(box.shape), list(box.shape)
    for bit in reversed(range(level)):
        upper = index >> bit & 1
        if not shape:
            return box if index == 0 else box._replace(shape=(0,))
        dim = most.index(max(most))
        half = most[dim] = (most[dim] + 1) // 2
        start[dim], shape[dim] = (start[dim] + half, max(shape[dim] - half, 0)) if upper else (start[dim], min(shape[dim], half))
    from_offset, to_offset = (tuple(a + b for a, b in zip(offset, start, strict=True)) for offset in (box.from_offset, box.to_offset))
    return box._replace(shape=tuple(shape), from_offset=from_offset, to_offset=to_offset)


def _window(tensor: torch.Tensor | None, offset: Sequence[int], shape: Sequence[int]) -> torch.Tensor:
    assert tensor is not None
    return tensor[tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))]


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _dtypes(listed: Mapping[str, Any]) -> tuple[torch.dtype, torch.dtype]:
    """Returns the dtypes in which a listed tensor leaves and arrives. Float4 travels as bytes."""
    import torch

    names, dims = (listed["sourceDtype"], listed["dtype"]), listed["sourceDims"]
    if names == (_float4.SINGLE, _float4.SINGLE):
        if not dims or dims[-1] != max(dims) or any(len(t["fromOffset"]) != dims[-1] + 1 for t in listed["transfers"]):
            raise LayoutError(f"tensor {listed['tensor']!r}: float4 is paired along the last dim, which cannot be transposed or stacked")
        return torch.uint8, torch.uint8
    before, after = map(_placements.torch_dtype, names)
    if before is None or after is None:
        raise LayoutError(f"tensor {listed['tensor']!r}: PyTorch cannot address the elements of {names[0]} and {names[1]}")
    return before, after


def _in_pairs(name: str, box: _Box) -> _Box:
    shape, from_offset, to_offset = (_float4.halve(name, values) for values in (box.shape, box.from_offset, box.to_offset))
    return box._replace(shape=shape, from_offset=from_offset, to_offset=to_offset)


def _turned(source: torch.Tensor, dims: Sequence[int]) -> torch.Tensor:
    """Returns a view that has the dims which are not listed, and then one for each entry of the list."""
    unlisted = [dim for dim in range(source.ndim) if dim not in dims]
    source = source.permute(unlisted + [dim for dim in dims if dim >= 0])
    return source[tuple(None if dim < 0 else slice(None) for dim in (*unlisted, *dims))]


class _Job:
    def __init__(self, ranks: Group, rank_of: dict[int, int], me: int, state: _state.State | None, out: _state.State | None) -> None:
        self.ranks, self.rank_of, self.me = ranks, rank_of, me
        self.state = {} if state is None else _tensors(state)
        self.out = None if out is None else _tensors(out)
        self.entries: list[_Entry] = []
        self.filled: dict[str, torch.Tensor] = {}
        # Where out holds a tied weight twice: the spare, and the shard that it copies at the end.
        self.spares: list[tuple[torch.Tensor, torch.Tensor]] = []
        # Views of what no box fills. They are cleared last, since they may share memory with the state.
        self.padding: list[torch.Tensor] = []

    def _views(self, client: Client, ref: Ref) -> Mapping[str, TensorView] | None:
        try:
            return client.rank(ref, self.me).tensors
        except NotFound:
            return None

    def prepare(self, client: Client, src: Ref, dst: Ref) -> None:
        """Fetches this rank's list, and finds every tensor that it names."""
        sources, targets = self._views(client, src), self._views(client, dst)
        if sources is None and targets is None:
            if self.state or self.out:
                raise LayoutError(f"process {self.me} has tensors, but is in neither {src} nor {dst}")
            return
        answer = client.call("GetTransfers", **{"from": src._asdict(), "to": dst._asdict()}, rank=self.me)
        shards: dict[str, torch.Tensor] = {}
        for listed in answer["tensors"]:
            name, dims = listed["tensor"], listed["sourceDims"]
            boxes = [self._box(transfer, dims) for transfer in listed["transfers"]]
            reduce = listed["transfers"][0]["reduce"] if boxes else ""
            before, after = _dtypes(listed)
            if listed["dtype"] == _float4.SINGLE:
                if reduce:
                    raise LayoutError(f"tensor {name!r}: it is a partial {reduce} in float4, which is too narrow to finish in")
                boxes = [_in_pairs(name, box) for box in boxes]
            source = None
            if sources and any(box.sender == self.ranks.rank for box in boxes):
                _, source = next(self._shards(self.state, "state", sources[listed["source"]]))
                source = _turned(source, dims)
            if targets and name in targets and name not in shards:
                shards[name] = self._target(targets[name])
            wire = after if after.itemsize < before.itemsize and not reduce else before
            self.entries.append(_Entry(name, boxes, source, shards.get(name), wire, reduce))
            if boxes:
                self._check_arithmetic(self.entries[-1], before, after)
        self._check_overlap()
        self._find_padding(shards)

    def _find_padding(self, shards: Mapping[str, torch.Tensor]) -> None:
        covered: dict[str, set[_boxes.Box]] = {name: set() for name in shards}
        for entry in self.entries:
            for box in entry.boxes:
                if box.receiver == self.ranks.rank:
                    covered[entry.tensor].add(_boxes.Box(box.to_offset, box.shape))
        for name, shard in shards.items():
            self.padding += [_window(shard, *gap) for gap in _boxes.gaps(shard.shape, covered[name])]

    def _devices(self, entry: _Entry) -> set[torch.device]:
        return {self.ranks.device} | {tensor.device for tensor in (entry.source, entry.target) if tensor is not None}

    def _check_arithmetic(self, entry: _Entry, before: torch.dtype, after: torch.dtype) -> None:
        for device in self._devices(entry):
            obstacle = _combine.obstacle(entry.reduce, before, after, device)
            if obstacle:
                raise LayoutError(f"tensor {entry.tensor!r}: {obstacle}")

    def _box(self, transfer: Mapping[str, Any], dims: Sequence[int]) -> _Box:
        for process in transfer["fromRank"], transfer["toRank"]:
            if process not in self.rank_of:
                raise LayoutError(f"process {process} has a part in the move, but is not in the group")
        offset = tuple(int(transfer["fromOffset"][dim]) if dim >= 0 else 0 for dim in dims)
        return _Box(
            self.rank_of[transfer["fromRank"]],
            self.rank_of[transfer["toRank"]],
            ints(transfer["shape"]),
            offset,
            ints(transfer["toOffset"]),
            tuple(int(index) for dim, index in enumerate(transfer["fromOffset"]) if dim not in dims),
        )

    def _shards(self, tensors: Mapping[str, torch.Tensor], what: str, view: TensorView) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields the shard under each name that it has in `tensors`, of which there must be one."""
        names = [name for name in (view.name, *view.aliases) if name in tensors]
        if not names:
            raise LayoutError(f"{what} has no tensor {view.name!r}")
        for name in names:
            local = _placements.local_tensor(tensors[name], _float4.in_pairs(view))
            if local.is_meta:
                raise LayoutError(f"{what} has tensor {name!r} on the meta device")
            yield name, _float4.as_bytes(local)

    def _target(self, view: TensorView) -> torch.Tensor:
        import torch

        if self.out is None:
            held = _float4.in_pairs(view)
            local = torch.empty(held.local_shape, dtype=_placements.torch_dtype(held.dtype), device=self.ranks.device)
            self.filled |= dict.fromkeys((view.name, *view.aliases), local)
            return _float4.as_bytes(local)
        shards = dict(self._shards(self.out, "out", view))
        for name, local in shards.items():
            if local.numel() and any(stride == 0 and size > 1 for size, stride in zip(local.shape, local.stride(), strict=True)):
                raise LayoutError(f"out has tensor {name!r} as an expanded view, whose elements share memory")
            self.filled[name] = self.out[name]
        first, *others = shards.values()
        self.spares += [(other, first) for other in others if other.data_ptr() != first.data_ptr()]
        return first

    def _check_overlap(self) -> None:
        """Refuses to write over what has yet to be read, unless every element stays where it is."""
        read = sorted({_extent(e.source) for e in self.entries if e.source is not None})
        reach = list(itertools.accumulate((stop for _, stop in read), max))
        for e in self.entries:
            received = [box for box in e.boxes if box.receiver == self.ranks.rank]
            if e.target is None or not received:
                continue
            start, stop = _extent(e.target)
            count = bisect.bisect_left(read, (stop, 0))
            in_place = e.source is not None and (e.source.data_ptr(), e.source.stride(), e.source.dtype) == (
                start,
                e.target.stride(),
                e.target.dtype,
            )
            if in_place and all(box.sender == box.receiver and box.from_offset == box.to_offset for box in received):
                continue
            if count and reach[count - 1] > start:
                raise LayoutError(f"tensor {e.tensor!r} of out shares memory with a tensor of state")

    def rounds(self, cap: int) -> Iterator[list[tuple[_Entry, _Box]]]:
        """Returns this rank's part of each round. Ranks agree on them, since NCCL may deadlock otherwise."""
        count = self.ranks.largest([len(self.entries)])[0]
        idle = [0] * (count - len(self.entries))
        levels = self.ranks.largest(self.ranks.together(lambda: [self._level(e, cap) for e in self.entries]) + idle)
        needs = self.ranks.largest([e.scratch(level) for e, level in zip(self.entries, levels, strict=False)] + idle)
        return self._fill_rounds(levels, needs, cap)

    def _fill_rounds(self, levels: list[int], needs: list[int], cap: int) -> Iterator[list[tuple[_Entry, _Box]]]:
        pieces: list[tuple[_Entry, _Box]] = []
        used = 0
        for entry, level, need in zip(self.entries, levels, needs, strict=False):
            for index in range(1 << level):
                if used + need > cap:
                    yield pieces
                    pieces, used = [], 0
                slices = (_slice(box, level, index) for box in entry.boxes)
                pieces += [(entry, box) for box in slices if all(box.shape)]
                used += need
        yield pieces

    @staticmethod
    def _level(entry: _Entry, cap: int) -> int:
        if entry.scratch(0) <= cap:
            return 0
        least = len(entry.boxes) * entry.wire.itemsize
        if least > cap:
            raise LayoutError(f"max_scratch is {cap}, but tensor {entry.tensor!r} needs at least {least} bytes")
        return next(level for level in itertools.count() if entry.scratch(level) <= cap)

    def exchange(self, pieces: list[tuple[_Entry, _Box]]) -> None:
        import torch
        import torch.distributed as dist

        me = self.ranks.rank
        messages: dict[tuple[int, int], list[int]] = {}
        for i, (entry, box) in enumerate(pieces):
            if box.sender != box.receiver or entry.reduce:
                messages.setdefault((box.sender, box.receiver), []).append(i)
        staged: dict[int, torch.Tensor] = {}
        ops = []
        for (sender, receiver), members in messages.items():
            # With the widest elements first, every piece is aligned with no padding.
            members.sort(key=lambda i: -pieces[i][0].wire.itemsize)
            sizes = [math.prod(pieces[i][1].shape) * pieces[i][0].wire.itemsize for i in members]
            message = torch.empty(sum(sizes), dtype=torch.uint8, device=self.ranks.device)
            for i, part in zip(members, message.split(sizes), strict=True):
                entry, box = pieces[i]
                staged[i] = part.view(entry.wire).view(box.shape)
                if sender == me:
                    staged[i].copy_(entry.read(box))
            if sender != receiver:
                op, peer = (dist.isend, receiver) if sender == me else (dist.irecv, sender)
                ops.append(dist.P2POp(op, message, group=self.ranks.handle, group_peer=peer))
        for work in dist.batch_isend_irecv(ops) if ops else ():
            work.wait()
        arrived = (i for i, (_, box) in enumerate(pieces) if box.receiver == me)
        # The terms of a partial source follow one another, with the same place.
        for _, run in itertools.groupby(arrived, lambda i: (id(pieces[i][0]), pieces[i][1].to_offset)):
            first, *others = run
            entry, box = pieces[first]
            value = staged[first] if first in staged else entry.read(box)
            value = _combine.combine(entry.reduce, [value, *(staged[i] for i in others)])
            _window(entry.target, box.to_offset, box.shape).copy_(value)

    def finish(self) -> None:
        """Fills the padding and spares, and waits for the devices. Over NCCL, waiting for a message only orders it in a stream."""
        import torch

        for gap in self.padding:
            gap.zero_()
        for spare, shard in self.spares:
            spare.copy_(shard)
        devices = {device for entry in self.entries for device in self._devices(entry)} | {spare.device for spare, _ in self.spares}
        for device in devices:
            torch.get_device_module(device).synchronize(device)
