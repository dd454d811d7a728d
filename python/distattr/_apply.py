"""Cuts a module's parameters as a stored plan says."""

from __future__ import annotations

from typing import TYPE_CHECKING

from . import _placements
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
    """
    import torch

    client, ref = client or Client(), as_ref(program)
    view = client.rank(ref, Group(None).global_rank if rank is None else rank)
    ref, views = Ref(ref.name, view.version), by_any_name(view)
    infos = client.call("GetPlan", **ref._asdict(), tensors=True)["tensors"]
    meshes = {name: info["mesh"] for info in infos for name in [info["name"], *info["aliases"]]}
    names: dict[torch.nn.Parameter, list[str]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    replacements: dict[str, torch.nn.Parameter] = {}
    for parameter, aliases in names.items():
        if not any(name in meshes for name in aliases):
            raise LayoutError(f"version {ref.version} of {ref.name!r} has no tensor {aliases[0]!r}")
        held = [views[name] for name in aliases if name in views]
        if any(other.sharding != held[0].sharding for other in held):
            raise LayoutError(f"the parameters {aliases} are tied, but the plan cuts them in different ways")
        shard = _cut(parameter.detach(), held[0]) if held else parameter.detach().to("meta")
        if held and mesh is not None:
            shard = _placements.to_dtensor(shard, held[0], meshes[held[0].name], mesh)
        replacements |= dict.fromkeys(aliases, torch.nn.Parameter(shard, parameter.requires_grad))
    for name, replacement in replacements.items():
        owner, _, attribute = name.rpartition(".")
        module.get_submodule(owner).register_parameter(attribute, replacement)
    return ref


def _cut(whole: torch.Tensor, view: TensorView) -> torch.Tensor:
    import torch
    from torch.distributed.tensor import DTensor

    if isinstance(whole, DTensor) or "partial(" in view.sharding:
        raise LayoutError(f"parameter {view.name!r} must be a whole, plain tensor, and its sharding not partial")
    if tuple(whole.shape) != view.shape:
        raise LayoutError(f"parameter {view.name!r} has shape {list(whole.shape)}, but the plan has {list(view.shape)}")
    for dim, ranges in enumerate(view.ranges):
        if view.local_shape[dim] != view.shape[dim]:
            # Joining copies, so that the whole tensor can be freed.
            whole = torch.cat([whole.narrow(dim, start, stop - start) for start, stop in ranges or [(0, 0)]], dim)
    return whole
