"""Cuts a module's parameters and buffers as a stored plan says."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from . import _float4, _geometry, _placements
from ._client import Client
from ._errors import LayoutError
from ._group import Group
from ._views import Ref, TensorView, as_ref, by_any_name

if TYPE_CHECKING:
    import torch
    from torch.distributed.device_mesh import DeviceMesh


def apply(
    module: torch.nn.Module,
    program: str | Ref,
    mesh: DeviceMesh | None = None,
    *,
    rank: int | None = None,
    client: Client | None = None,
) -> Ref:
    """Replaces each parameter of a module by this rank's shard, and returns the version used.

    With a `mesh` the shards are DTensors, and otherwise plain tensors. Every
    rank must start with the same values, or on the meta device: nothing is
    communicated. Tied parameters stay tied, dtypes stay as they are, and those
    of another pipeline stage go to the meta device. `rank` defaults to the
    global rank. After an error the module is unchanged.

    A buffer is replaced too if the plan cuts it on this rank. Any other stays
    the whole, plain tensor that it is.
    """
    import torch

    client, ref = client or Client(), as_ref(program)
    view = client.rank(ref, Group(None).global_rank if rank is None else rank)
    ref, views = Ref(ref.name, view.version), by_any_name(view)
    infos = client.call("GetPlan", **ref._asdict(), tensors=True)["tensors"]
    meshes = {name: info["mesh"] for info in infos for name in [info["name"], *info["aliases"]]}

    def held(aliases: list[str]) -> TensorView | None:
        found = [views[name] for name in aliases if name in views]
        if any(other.sharding != found[0].sharding for other in found):
            raise LayoutError(f"the tensors {aliases} are tied, but the plan cuts them in different ways")
        return found[0] if found else None

    def shard(whole: torch.Tensor, view: TensorView) -> torch.Tensor:
        if _float4.is_paired(whole.dtype):
            view = _float4.in_pairs(view)
        local = _cut(whole.detach(), view)
        return local if mesh is None else _placements.to_dtensor(local, view, meshes[view.name], mesh)

    replacements: dict[str, torch.Tensor] = {}
    for parameter, aliases in _tied(module.named_parameters(remove_duplicate=False)).items():
        if not any(name in meshes for name in aliases):
            raise LayoutError(f"version {ref.version} of {ref.name!r} has no tensor {aliases[0]!r}")
        mine = held(aliases)
        data = shard(parameter, mine) if mine else parameter.detach().to("meta")
        replacements |= dict.fromkeys(aliases, torch.nn.Parameter(data, parameter.requires_grad))
    for buffer, aliases in _tied(module.named_buffers(remove_duplicate=False)).items():
        mine = held(aliases)
        if mine and not _is_whole(mine.sharding):
            replacements |= dict.fromkeys(aliases, shard(buffer, mine))
    for name, replacement in replacements.items():
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, replacement)
    return ref


def _tied(named: Iterable[tuple[str, torch.Tensor]]) -> dict[torch.Tensor, list[str]]:
    """Returns the names of each tensor."""
    names: dict[torch.Tensor, list[str]] = {}
    for name, tensor in named:
        names.setdefault(tensor, []).append(name)
    return names


def _is_whole(sharding: str) -> bool:
    parsed = _geometry.parse(sharding)
    return parsed is not None and not any(parsed[0]) and not parsed[1]


def _cut(whole: torch.Tensor, view: TensorView) -> torch.Tensor:
    import torch
    from torch.distributed.tensor import DTensor

    if isinstance(whole, DTensor) or "partial(" in view.sharding:
        raise LayoutError(f"tensor {view.name!r} must be a whole, plain tensor, and its sharding not partial")
    if tuple(whole.shape) != view.shape:
        raise LayoutError(f"tensor {view.name!r} has shape {list(whole.shape)}, but the plan has {list(view.shape)}")
    part = _float4.as_bytes(whole)
    for dim, ranges in enumerate(view.ranges):
        if view.local_shape[dim] != view.shape[dim]:
            # Joining copies, so that the whole tensor can be freed.
            part = torch.cat([part.narrow(dim, start, stop - start) for start, stop in ranges or [(0, 0)]], dim)
    return part.view(whole.dtype)
