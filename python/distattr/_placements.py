"""Translates between shardings and DTensor placements, and refuses what is in doubt."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from . import _float4, _geometry
from ._errors import LayoutError
from ._geometry import Cut, Cuts
from ._views import Ranges, TensorView

if TYPE_CHECKING:
    import torch
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Placement

_NOT_AXES = {"_", "auto", "None", "null", "R"}


def torch_dtype(name: str) -> torch.dtype | None:
    """Returns None for a type that PyTorch cannot address by element."""
    import torch

    if name in ("int2", "int4", "uint2", "uint4"):
        return None
    dtype = getattr(torch, {"float8_e8m0": "float8_e8m0fnu"}.get(name, name), None)
    return dtype if isinstance(dtype, torch.dtype) else None


class Grid:
    """A DeviceMesh, with names that a sharding can use."""

    def __init__(self, mesh: DeviceMesh, names: Sequence[str] | None = None) -> None:
        names = names or mesh.mesh_dim_names or ()
        if not names or any(not re.fullmatch(r"[A-Za-z_]\w*", name) or name in _NOT_AXES for name in names):
            names = [f"axis{i}" for i in range(mesh.ndim)]
        self.sizes = dict(zip(names, mesh.shape, strict=True))
        self.ids = mesh.mesh
        coords = mesh.get_coordinate()
        #: None if this process is not in the mesh.
        self.coords = None if coords is None else dict(zip(names, coords, strict=True))

    def same(self, size: int, a: Cuts, b: Cuts) -> bool:
        return _geometry.same(size, a, b, tuple(self.sizes.items()))

    def held(self, shape: Sequence[int], dims: Sequence[Cuts]) -> tuple[Ranges, ...]:
        return tuple(_geometry.ranges(n, cuts, self.sizes, self.coords or {}) for n, cuts in zip(shape, dims, strict=True))

    def check_order(self, name: str, dims: Sequence[Cuts]) -> None:
        for axis in {axis for cuts in dims for cut in cuts for axis in cut.axes}:
            if bool((self.ids.diff(dim=list(self.sizes).index(axis)) < 0).any()):
                raise LayoutError(
                    f"tensor {name!r}: the ranks of its mesh do not ascend along {axis!r}. PyTorch then cuts by coordinate "
                    "in some calls and by sorted rank in others, so its layout cannot be told; build the mesh in ascending order"
                )


def _label(name: str, placements: Sequence[Placement], rank: int, grid: Grid) -> tuple[list[Cuts], dict[str, str]]:
    """Returns what placements say, taken at their word."""
    from torch.distributed.tensor import Partial, Replicate, Shard
    from torch.distributed.tensor.placement_types import _StridedShard

    dims: list[Cuts] = [()] * rank
    partial: dict[str, str] = {}
    for axis, placement in zip(grid.sizes, placements, strict=True):
        if type(placement) is Shard or type(placement) is _StridedShard:
            dims[placement.dim] += (Cut((axis,), getattr(placement, "split_factor", 1)),)
        elif type(placement) is Partial:
            partial |= {axis: placement.reduce_op} if grid.sizes[axis] > 1 else {}
        elif type(placement) is not Replicate:
            raise LayoutError(f"tensor {name!r}: the placement {placement!r} has no sharding")
    return dims, partial


def _as_fully_sharded(cuts: Cuts, grid: Grid) -> Cuts:
    """Returns what fully_shard means by a strided label: a plain cut that comes after those that follow it."""
    order: list[Cut] = []
    for cut in reversed(cuts):
        before = [math.prod(grid.sizes[c.axes[0]] for c in order[:i]) for i in range(len(order) + 1)]
        if cut.blocks not in before:
            return cuts
        order.insert(before.index(cut.blocks), Cut(cut.axes))
    return tuple(order)


def readings(name: str, tensor: DTensor, grid: Grid) -> tuple[list[tuple[list[Cuts], bool]], dict[str, str]]:
    """Returns the distinct layouts that a DTensor's label may stand for, each with whether the local shape fits it."""
    dims, partial = _label(name, tensor.placements, tensor.ndim, grid)
    grid.check_order(name, dims)
    axes = list(grid.sizes)
    entries: Any = getattr(tensor._spec, "shard_order", None) or ()
    for dim, order in entries:
        if all(cut.blocks == 1 for cut in dims[dim]):
            dims[dim] = tuple(Cut((axes[i],)) for i in order)
    options = []
    for size, cuts in zip(tensor.shape, dims, strict=True):
        nested = _as_fully_sharded(cuts, grid)
        options.append([nested] if grid.same(size, nested, cuts) else [nested, cuts])
    local = tuple(tensor._local_tensor.shape)
    layouts = [list(layout) for layout in itertools.product(*options)]
    return [(layout, tuple(map(_geometry.length, grid.held(tensor.shape, layout))) == local) for layout in layouts], partial


def sharding_text(dims: Sequence[Cuts], partial: dict[str, str]) -> str:
    terms = " ".join(f"{axis}={op}" for axis, op in partial.items())
    return f"[{', '.join(map(_geometry.text, dims))}]" + (f" partial({terms})" if partial else "")


def local_tensor(tensor: torch.Tensor, view: TensorView) -> torch.Tensor:
    """Returns the shard that a tensor or DTensor holds, which must be the one that a view describes."""
    from torch.distributed.tensor import DTensor

    if isinstance(tensor, DTensor):
        grid = Grid(tensor.device_mesh)
        layouts, partial = readings(view.name, tensor, grid) if grid.coords is not None else ([], {})
        fits = any(grid.held(tensor.shape, dims) == view.ranges for dims, _ in layouts)
        if not fits or tuple(tensor.shape) != view.shape or bool(partial) != ("partial(" in view.sharding):
            raise LayoutError(
                f"tensor {view.name!r} is {list(tensor.shape)} as {tensor.placements}, "
                f"but the plan has {list(view.shape)} as {view.sharding}"
            )
        tensor = tensor._local_tensor
    tensor = _float4.shaped(tensor, view)
    if tuple(tensor.shape) != view.local_shape or tensor.dtype != torch_dtype(view.dtype):
        raise LayoutError(
            f"tensor {view.name!r} is {tensor.dtype}{list(tensor.shape)} on this rank, "
            f"but the plan has {view.dtype}{list(view.local_shape)}"
        )
    return tensor.detach()


def _placements(view: TensorView, axes: dict[str, int], grid: Grid) -> list[Placement]:
    from torch.distributed.tensor import Partial, Replicate, Shard
    from torch.distributed.tensor.placement_types import _StridedShard

    inexpressible = LayoutError(
        f"tensor {view.name!r}: no DTensor placements mean {view.sharding} on {list(view.shape)}; use its local tensor"
    )
    if not (parsed := _geometry.parse(view.sharding)) or torch_dtype(view.dtype) is None:
        raise inexpressible
    dims, partial = parsed
    for axis in [axis for cuts in dims for cut in cuts for axis in cut.axes] + list(partial):
        if grid.sizes.get(axis, 1) != axes[axis]:
            raise LayoutError(f"tensor {view.name!r} is {view.sharding} with {axis}={axes[axis]}, but the mesh has {grid.sizes}")
    by_axis: dict[str, Placement] = {axis: Partial(op) for axis, op in partial.items()}
    position = {axis: i for i, axis in enumerate(grid.sizes)}
    for dim, cuts in enumerate(dims):
        order = [(axis, cut.blocks) for cut in cuts for axis in cut.axes if axis in position]
        for i, (axis, blocks) in enumerate(order):
            # PyTorch cuts in mesh order, so an axis that should have cut earlier leaves blocks.
            blocks *= math.prod(axes[earlier] for earlier, _ in order[:i] if position[earlier] > position[axis])
            by_axis[axis] = Shard(dim) if blocks == 1 else _StridedShard(dim, split_factor=blocks)
    placements = [by_axis.get(axis, Replicate()) for axis in grid.sizes]
    labelled, _ = _label(view.name, placements, len(dims), grid)
    sizes = tuple((axes | grid.sizes).items())
    if not all(_geometry.same(n, a, b, sizes) for n, a, b in zip(view.shape, dims, labelled, strict=True)):
        raise inexpressible
    grid.check_order(view.name, labelled)
    if grid.coords is None or grid.held(view.shape, labelled) != view.ranges:
        raise LayoutError(
            f"tensor {view.name!r}: this process is at {grid.coords} in the mesh, but has the shard {view.ranges} of another place"
        )
    return placements


def to_dtensor(local: torch.Tensor, view: TensorView, plan_mesh: str, mesh: DeviceMesh) -> DTensor:
    """Labels a shard, with no copy and no communication."""
    import torch
    from torch.distributed.tensor import DTensor

    axes = _geometry.parse_mesh(plan_mesh)
    by_position = not mesh.mesh_dim_names and tuple(axes.values()) == tuple(mesh.shape)
    placements = _placements(view, axes, Grid(mesh, list(axes) if by_position else None))
    strides, step = [0] * len(view.shape), 1
    for dim in reversed(view.stored_dims or range(len(view.shape))):
        strides[dim], step = step, step * max(view.shape[dim], 1)
    return DTensor.from_local(local, mesh, placements, run_check=False, shape=torch.Size(view.shape), stride=tuple(strides))
