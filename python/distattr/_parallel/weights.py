"""Gives a rank's shards their first values."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.state_dict_loader import load

from .._attach import Attachment
from .._errors import InvalidArgument, LayoutError
from .._views import by_any_name
from .export import named_tensors
from .pieces import LocalType
from .shard import Shard
from .world import World


@dataclass(frozen=True)
class Weight:
    """A parameter or a buffer of the model."""

    #: The first is the one that named_parameters or named_buffers gives.
    names: Sequence[str]
    shape: torch.Size
    dtype: torch.dtype
    is_parameter: bool
    #: Whether a state dict has it.
    is_saved: bool
    #: What this rank keeps of it, or None if it is on other stages.
    type: LocalType | None

    @property
    def is_cut(self) -> bool:
        """Whether any rank that holds it has only a part."""
        return self.type is not None and self.type.sharding.strip("[]_, ") != "" and self.shape.numel() > 0

    def wrap(self, local: torch.Tensor) -> torch.Tensor:
        """Returns this rank's part of it, or of a tensor that is cut alike, as a checkpoint needs that."""
        assert self.type
        owned = self.type.owned.dims if self.type.owned else None
        return Shard(local, self.shape, self.type.held.dims, owned) if self.is_cut else local


def list_weights(model: torch.nn.Module, types: Mapping[str, LocalType]) -> list[Weight]:
    names: dict[torch.Tensor, list[str]] = {}
    for name, tensor in named_tensors(model):
        names.setdefault(tensor, []).append(name)

    def is_saved(name: str) -> bool:
        owner, _, attribute = name.rpartition(".")
        return attribute not in model.get_submodule(owner)._non_persistent_buffers_set

    return [
        Weight(
            aliases,
            tensor.shape,
            tensor.dtype,
            isinstance(tensor, torch.nn.Parameter),
            any(map(is_saved, aliases)),
            next((types[name] for name in aliases if name in types), None),
        )
        for tensor, aliases in names.items()
    ]


def first_values(
    world: World,
    model: torch.nn.Module,
    weights: Sequence[Weight],
    source: str | os.PathLike[str] | Attachment | None,
    device: torch.device,
) -> dict[str, torch.Tensor]:
    """Returns this rank's shards, by first name. A saved float that nothing fills is NaN, so that forgetting to load it shows."""
    wholes = dict(named_tensors(model))
    held = [weight for weight in weights if weight.type]
    shards = world.together(lambda: _from_attachment(source, held, device) if isinstance(source, Attachment) else {})
    for weight in held:
        assert weight.type
        if weight.names[0] not in shards:
            unset = torch.nan if weight.dtype.is_floating_point else 0
            shards[weight.names[0]] = torch.full(weight.type.shape, unset, dtype=weight.dtype, device=device)
    own = [weight for weight in weights if source is None or not weight.is_saved]
    wholes.update(world.together(lambda: _made_again(model, [w for w in own if not w.is_saved and wholes[w.names[0]].is_meta])))
    for weight in own:
        if not wholes[weight.names[0]].is_meta:
            whole = _of_first_rank(world, wholes[weight.names[0]])
            if weight.type:
                shards[weight.names[0]].copy_(weight.type.held.take(whole))
    if source is not None and not isinstance(source, Attachment):
        world.together(lambda: _load(Path(source), [weight for weight in held if weight.is_saved], shards))
    return shards


def _of_first_rank(world: World, tensor: torch.Tensor) -> torch.Tensor:
    """Returns rank 0's values, so that replicas start alike even if the ranks' seeds differ."""
    whole = tensor.detach().to(world.device, copy=True, memory_format=torch.contiguous_format)
    if whole.numel():
        dist.broadcast(whole.view(-1).view(torch.uint8), 0)
    return whole


def _made_again(model: torch.nn.Module, buffers: Sequence[Weight]) -> dict[str, torch.Tensor]:
    """Has their modules compute the buffers that are on the meta device and in no checkpoint, such as rotary frequencies."""
    made = {}
    for buffer in buffers:
        path, _, attribute = buffer.names[0].rpartition(".")
        module = copy.deepcopy(model.get_submodule(path))
        # No integer can mark that it is unset, so it is made twice from different starts, and must come out the same.
        attempts = []
        for start in (0, 1):
            for name, tensor in module.named_buffers(recurse=False):
                module._buffers[name] = torch.full(tensor.shape, start, dtype=tensor.dtype)
            _initialise(model, path, module)
            attempts.append(getattr(module, attribute))
        if attempts[0].is_meta or not torch.equal(*attempts):
            raise InvalidArgument(
                f"the buffer {buffer.names[0]!r} is on the meta device, and no checkpoint has it, since it is not persistent; "
                "give it its values before parallelize, or set it in its module's reset_parameters"
            )
        made[buffer.names[0]] = attempts[0]
    return made


def _initialise(model: torch.nn.Module, path: str, module: torch.nn.Module) -> None:
    """Calls PyTorch's hook for that, or transformers', which the nearest model around the module has."""
    reset = getattr(module, "reset_parameters", None)
    parts = path.split(".")
    around = [model.get_submodule(".".join(parts[:depth])) for depth in reversed(range(len(parts) + 1))]
    initialise = next(filter(None, (getattr(outer, "_init_weights", None) for outer in around)), None)
    with torch.no_grad():
        if reset:
            reset()
        elif initialise:
            initialise(module)


def _from_attachment(attachment: Attachment, weights: Sequence[Weight], device: torch.device) -> dict[str, torch.Tensor]:
    views, shards = by_any_name(attachment.view), {}
    for weight in weights:
        assert weight.type
        view = next((views[name] for name in weight.names if name in views), None)
        if not weight.is_saved:
            continue
        if view is None:
            raise LayoutError(f"the attachment has no tensor {weight.names[0]!r}")
        shard = shards[weight.names[0]] = attachment[view.name]
        if (view.shape, view.ranges, shard.dtype, shard.device) != (weight.shape, weight.type.held.dims, weight.dtype, device):
            theirs = f"{view.dtype}{list(view.shape)} cut as {view.sharding} on {shard.device}"
            ours = f"{str(weight.dtype).removeprefix('torch.')}{list(weight.shape)} cut as {weight.type.sharding} on {device}"
            raise LayoutError(f"the attachment has {view.name!r} as {theirs}, but the module updates it as {ours}")
    return shards


def _load(path: Path, weights: Sequence[Weight], shards: Mapping[str, torch.Tensor]) -> None:
    if (path / ".metadata").exists():
        _load_distributed(path, weights, shards)
        return
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not files or not path.exists():
        raise InvalidArgument(f"{path} is neither a safetensors file nor a folder of those or of a distributed checkpoint")
    from safetensors import safe_open

    with contextlib.ExitStack() as opened:
        slices: dict[str, Any] = {}
        for file in files:
            reader = opened.enter_context(safe_open(file, "pt"))
            if twice := slices.keys() & reader.keys():
                raise InvalidArgument(f"several files in {path} have the tensor {min(twice)!r}")
            slices.update({name: reader.get_slice(name) for name in reader.keys()})
        for weight in weights:
            stored = slices[_stored_name(path, weight, {name: slices[name].get_shape() for name in weight.names if name in slices})]
            shard = weight.wrap(shards[weight.names[0]])
            if not isinstance(shard, Shard):
                shard.copy_(stored[...])
                continue
            for chunk, part, _ in shard.chunks():
                part.copy_(stored[tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))])


def _load_distributed(path: Path, weights: Sequence[Weight], shards: Mapping[str, torch.Tensor]) -> None:
    stored = FileSystemReader(path).read_metadata().state_dict_metadata
    # A checkpoint that also has an optimiser's state keeps the model's under the key "model".
    prefix = "" if all(stored.keys() & set(weight.names) for weight in weights) else "model."
    shapes = {name.removeprefix(prefix): getattr(entry, "size", ()) for name, entry in stored.items() if name.startswith(prefix)}
    load(
        {prefix + _stored_name(path, weight, shapes): weight.wrap(shards[weight.names[0]]) for weight in weights},
        checkpoint_id=path,
        no_dist=True,
    )


def _stored_name(path: Path, weight: Weight, shapes: Mapping[str, Sequence[int]]) -> str:
    name = next((name for name in weight.names if name in shapes), None)
    if name is None:
        raise LayoutError(f"{path} has no tensor {weight.names[0]!r}")
    if tuple(shapes[name]) != weight.shape:
        raise LayoutError(f"{path} has {name!r} with shape {list(shapes[name])}, but the model has {list(weight.shape)}")
    return name
