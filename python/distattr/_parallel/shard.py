"""A rank's part of a tensor, in the form that torch.distributed.checkpoint saves and loads."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from .._views import Ranges

aten = torch.ops.aten

#: A stretch of a dim: where it starts in the whole tensor and in the shard, its length, and whether the rank writes it.
_Run = tuple[int, int, int, bool]


class Shard(torch.Tensor):
    """Has the shape of the whole tensor, and the elements of `local`, whose memory it shares."""

    local: torch.Tensor
    #: For each dim, the half-open ranges of the whole tensor that `local` holds.
    ranges: tuple[Ranges, ...]
    #: The ranges of `local` that this rank writes to a checkpoint, or None if other ranks write it all.
    owned: tuple[Ranges, ...] | None

    @staticmethod
    def __new__(
        cls: type[Shard], local: torch.Tensor, shape: Sequence[int], ranges: tuple[Ranges, ...], owned: tuple[Ranges, ...] | None
    ) -> Shard:
        shard = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=local.dtype, device=local.device)
        shard.local, shard.ranges, shard.owned = local, ranges, owned
        return shard

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Shard({self.local!r}, of {list(self.shape)} at {self.ranges})"

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None) -> Any:  # type: ignore[override]
        first = args[0]
        if func in (aten.detach.default, aten.clone.default, aten._to_copy.default, aten.empty_like.default, aten.zeros_like.default):
            return Shard(func(first.local, **(kwargs or {})), first.shape, first.ranges, first.owned)
        if func is aten.new_empty.default and tuple(args[1]) == first.shape:  # how async_save starts its copy
            return Shard(func(first.local, first.local.shape, **(kwargs or {})), first.shape, first.ranges, first.owned)
        if func is aten.copy_.default and all(isinstance(arg, Shard) for arg in args[:2]) and first.ranges == args[1].ranges:
            first.local.copy_(args[1].local)
            return first
        raise TypeError(f"{func} needs the whole of a tensor of which this rank has a shard; use its `local`, or full_state_dict()")

    def chunks(self) -> Iterator[tuple[ChunkStorageMetadata, torch.Tensor, bool]]:
        """Yields each box of the shard, with its elements and whether this rank writes it."""
        owned = self.owned or [()] * len(self.ranges)
        for runs in itertools.product(*map(_runs, self.ranges, owned)):
            starts, offsets, sizes, written = zip(*runs, strict=True)
            part = self.local[tuple(slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True))]
            yield ChunkStorageMetadata(torch.Size(starts), torch.Size(sizes)), part, all(written)

    def __create_write_items__(self, fqn: str, _: object) -> list[WriteItem]:
        properties = TensorProperties.create_from_tensor(self.local)
        return [
            WriteItem(MetadataIndex(fqn, chunk.offsets), WriteItemType.SHARD, tensor_data=TensorWriteData(chunk, properties, self.shape))
            for chunk, _, written in self.chunks()
            if written
        ]

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [chunk for chunk, _, _ in self.chunks()]

    def __get_tensor_shard__(self, index: MetadataIndex) -> torch.Tensor:
        assert index.offset is not None
        window = []
        for start, held, owned in zip(index.offset, self.ranges, self.owned or [()] * len(self.ranges), strict=True):
            offset, size = next((offset, size) for at, offset, size, _ in _runs(held, owned) if at == start)
            window.append(slice(offset, offset + size))
        return self.local[tuple(window)]


def _runs(held: Ranges, owned: Ranges) -> list[_Run]:
    """Divides a dim's ranges wherever what the rank writes starts or stops."""
    runs, offset = [], 0
    for start, stop in held:
        end = offset + stop - start
        edges = sorted({offset, end, *(edge for edges in owned for edge in edges if offset < edge < end)})
        runs += [(start + low - offset, low, high - low, any(a <= low < b for a, b in owned)) for low, high in itertools.pairwise(edges)]
        offset = end
    return runs


torch.serialization.add_safe_globals([Shard])
