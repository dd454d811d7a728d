"""Reads a PyTorch distributed checkpoint into an attachment. Importing this imports PyTorch."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, ReadItem
from torch.distributed.checkpoint.storage import StorageReader

from . import _float4, _placements
from ._errors import Error, LayoutError
from ._views import Ranges, TensorView, by_any_name

if TYPE_CHECKING:
    from ._attach import Attachment

# A plan's names for an optimiser's tensors, where torch.optim has others.
_OPTIMIZER_KEYS = {"momentum": "momentum_buffer"}


class Keys(NamedTuple):
    """Says under which keys a checkpoint has a plan's tensors. `Attachment.load` describes the fields."""

    prefix: str
    optimizer: str | None
    rename: Mapping[str, str | None]


class _Run(NamedTuple):
    """Neighbouring indexes of one dim that a stored chunk and the shard both hold."""

    in_chunk: int
    in_shard: int
    length: int


class _Read(NamedTuple):
    """What one stored chunk gives to one shard: every combination of a run from each dim."""

    shard: torch.Tensor
    runs: list[list[_Run]]


class Load:
    """One rank's load of a checkpoint. Making it checks everything and writes nothing."""

    def __init__(self, weights: Attachment, checkpoint: str | os.PathLike[str] | StorageReader, keys: Keys, cast: bool) -> None:
        self._weights, self._keys, self._cast = weights, keys, cast
        self._folder = None if isinstance(checkpoint, StorageReader) else checkpoint
        self._reader = checkpoint if isinstance(checkpoint, StorageReader) else FileSystemReader(checkpoint)
        self._files = self._stamps()
        try:
            self._metadata = self._reader.read_metadata()
        except (FileNotFoundError, NotADirectoryError) as e:
            raise Error(f"{checkpoint} is not the folder of a finished PyTorch distributed checkpoint: {e}") from e
        self._views = by_any_name(weights.view)
        self._items: list[ReadItem] = []
        self._reads: list[_Read] = []
        self._zeroed: list[torch.Tensor] = []
        #: The tensors that the checkpoint does not fill.
        self.missing: list[str] = []
        wanted = [view for view in weights.view.tensors.values() if view.role not in ("constant", "gradient")]
        for view in wanted:
            self._plan(view)
        if len(self.missing) == len(wanted) and any(map(self._candidates, wanted)):
            raise LayoutError(f"the checkpoint fills no tensor of this rank; its keys are such as {self._some_keys()}")

    def _stamps(self) -> set[tuple[str, int, int, int]]:
        """Returns what changes when a file of the checkpoint is written or replaced."""
        if self._folder is None or not os.path.isdir(self._folder):
            return set()
        files = {entry.name: entry.stat() for entry in os.scandir(self._folder) if entry.name.endswith((".distcp", ".metadata"))}
        return {(name, stat.st_ino, stat.st_size, stat.st_mtime_ns) for name, stat in files.items()}

    def _some_keys(self) -> list[str]:
        return list(itertools.islice(self._metadata.state_dict_metadata, 3))

    def _renamed(self, view: TensorView) -> list[str | None]:
        """Returns the keys that the caller gave a tensor. A weight's None also holds for its optimiser state."""
        keys = [self._keys.rename[name] for name in (view.name, *view.aliases) if name in self._keys.rename]
        owner = self._owner(view)
        if not keys and owner and None in self._renamed(owner):
            return [None]
        return keys

    def _owner(self, view: TensorView) -> TensorView | None:
        """Returns the weight to which an optimiser's tensor belongs."""
        return self._views.get(view.name.rpartition(".")[0]) if view.role == "optimizer" else None

    def _candidates(self, view: TensorView) -> list[str]:
        """Returns the keys that may hold a tensor, the best first."""
        renamed = self._renamed(view)
        if renamed:
            return [key for key in renamed if key is not None]
        keys = [self._keys.prefix + name for name in (view.name, *view.aliases)]
        owner, suffix = self._owner(view), view.name.rpartition(".")[2]
        if owner and self._keys.optimizer is not None:
            keys += [f"{self._keys.optimizer}{name}.{_OPTIMIZER_KEYS.get(suffix, suffix)}" for name in (owner.name, *owner.aliases)]
        return keys

    def _key(self, view: TensorView) -> str | None:
        return next((key for key in self._candidates(view) if key in self._metadata.state_dict_metadata), None)

    def _plan(self, view: TensorView) -> None:
        key, owner = self._key(view), self._owner(view)
        owner_key = self._key(owner) if owner else None
        if key is not None:
            self._add(view, key, self._cast)
        elif None in self._renamed(view):
            self.missing.append(view.name)
        elif self._renamed(view) or view.role == "parameter":
            raise self._lacks(view)
        elif owner_key is None:
            self.missing.append(view.name)
        elif view.name.endswith(".master"):
            # Left as it was, the master would undo the load at the first step.
            self._add(view, owner_key, True)
        elif self._keys.optimizer is not None:
            raise self._lacks(view)
        else:
            self._zeroed.append(self._weights[view.name])
            self.missing.append(view.name)

    def _lacks(self, view: TensorView) -> LayoutError:
        return LayoutError(
            f"tensor {view.name!r}: the checkpoint has no key {' or '.join(map(repr, self._candidates(view)))}; "
            f"its keys are such as {self._some_keys()}. Pass prefix, optimizer or rename"
        )

    def _add(self, view: TensorView, key: str, cast: bool) -> None:
        stored = self._metadata.state_dict_metadata[key]
        if not isinstance(stored, TensorStorageMetadata):
            raise LayoutError(f"tensor {view.name!r}: the checkpoint's {key!r} is not a tensor")
        view = _float4.in_pairs(view)
        _check(view, key, stored, cast)
        shard = _float4.as_bytes(_float4.shaped(self._weights[view.name], view))
        covered = 0
        for index, chunk in enumerate(stored.chunks):
            runs = [_runs(*dim) for dim in zip(view.ranges, chunk.offsets, chunk.sizes, strict=True)]
            if not all(runs):
                continue
            covered += math.prod(sum(run.length for run in dim) for dim in runs)
            # The reader decodes a whole chunk for each item, so one item spans all of its runs.
            starts = [min(run.in_chunk for run in dim) for dim in runs]
            stops = [max(run.in_chunk + run.length for run in dim) for dim in runs]
            item = ReadItem(
                type=LoadItemType.TENSOR,
                dest_index=MetadataIndex(view.name, index=len(self._reads)),
                dest_offsets=torch.Size([0] * len(runs)),
                storage_index=MetadataIndex(key, chunk.offsets, index),
                storage_offsets=torch.Size(starts),
                lengths=torch.Size(stop - start for start, stop in zip(starts, stops, strict=True)),
            )
            self._items.append(item)
            self._reads.append(_Read(shard, runs))
        if covered != shard.numel():
            raise LayoutError(f"tensor {view.name!r}: the chunks of {key!r} hold {covered} elements for a shard of {shard.numel()}")

    def run(self) -> None:
        reader = self._reader
        reader.set_up_storage_reader(self._metadata, True)
        (plan,) = reader.prepare_global_plan([reader.prepare_local_plan(LoadPlan(self._items))])
        reader.read_data(plan, _Planner(self._reads, self._dtypes())).wait()
        for tensor in self._zeroed:
            tensor.zero_()
        if self._stamps() != self._files:
            raise Error(f"{self._folder} changed while it was being read, so the weights may be a mix; load again")

    def _dtypes(self) -> dict[str, torch.dtype]:
        stored = self._metadata.state_dict_metadata
        return {key: entry.properties.dtype for key, entry in stored.items() if isinstance(entry, TensorStorageMetadata)}


def _check(view: TensorView, key: str, stored: TensorStorageMetadata, cast: bool) -> None:
    before, after = stored.properties.dtype, _placements.torch_dtype(view.dtype)
    mismatch = f"tensor {view.name!r} is {view.dtype}{list(view.shape)}, but the checkpoint's {key!r} is {before}{list(stored.size)}"
    if "partial(" in view.sharding:
        raise LayoutError(f"tensor {view.name!r} is {view.sharding}, and a checkpoint cannot fill the terms of a partial tensor")
    if after is None or tuple(stored.size) != view.shape:
        raise LayoutError(mismatch)
    if before == after:
        return
    # A narrower type is likely to be quantised, and its codes mean nothing without their scales.
    if any(dtype.is_complex or dtype.itemsize < 2 for dtype in (before, after)) or before.is_floating_point != after.is_floating_point:
        raise LayoutError(f"{mismatch}; only floats, or integers, of 16 bits or more are cast to one another")
    if not cast:
        raise LayoutError(f"{mismatch}; pass cast=True to convert it")


def _runs(held: Ranges, offset: int, size: int) -> list[_Run]:
    """Returns the part of a dim's held ranges that lies in a chunk."""
    runs, position = [], 0
    for start, stop in held:
        first, last = max(start, offset), min(stop, offset + size)
        if first < last:
            runs.append(_Run(first - offset, position + first - start, last - first))
        position += stop - start
    return runs


class _Planner(DefaultLoadPlanner):
    """Tells a reader where each item goes: straight into the shard if it is one box there, or else through a copy."""

    def __init__(self, reads: list[_Read], dtypes: Mapping[str, torch.dtype]) -> None:
        super().__init__()
        self._reads, self._dtypes = reads, dtypes

    def _read(self, item: ReadItem) -> tuple[_Read, bool]:
        assert item.dest_index.index is not None
        read = self._reads[item.dest_index.index]
        return read, all(len(dim) == 1 for dim in read.runs) and not _float4.is_paired(self._dtypes[item.storage_index.fqn])

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        read, direct = self._read(read_item)
        if direct:
            return read.shard[tuple(slice(run.in_shard, run.in_shard + run.length) for (run,) in read.runs)]
        return torch.empty(read_item.lengths, dtype=self._dtypes[read_item.storage_index.fqn], device="cpu")

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> None:
        read, direct = self._read(read_item)
        if direct:
            return
        for box in itertools.product(*read.runs):
            starts = (run.in_chunk - offset for run, offset in zip(box, read_item.storage_offsets, strict=True))
            source = tuple(slice(start, start + run.length) for start, run in zip(starts, box, strict=True))
            target = tuple(slice(run.in_shard, run.in_shard + run.length) for run in box)
            read.shard[target].copy_(_float4.as_bytes(tensor)[source])
