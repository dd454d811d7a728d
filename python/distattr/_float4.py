"""A plan counts float4 elements, but PyTorch counts pairs of them along the last dim."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from . import _geometry
from ._errors import LayoutError
from ._geometry import Cuts
from ._views import TensorView

if TYPE_CHECKING:
    import torch

#: The names of the type in a plan and in PyTorch.
SINGLE, PAIR = "float4_e2m1", "float4_e2m1fn_x2"


def is_paired(dtype: torch.dtype) -> bool:
    return str(dtype) == f"torch.{PAIR}"


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Returns float4 pairs as uint8, for which PyTorch has every kind of copy, and any other tensor as it is."""
    import torch

    return tensor.view(torch.uint8) if is_paired(tensor.dtype) else tensor


def _half(name: str, count: int) -> int:
    if count % 2:
        raise LayoutError(f"tensor {name!r}: PyTorch holds float4 in pairs along the last dim, and the plan parts a pair")
    return count // 2


def halve(name: str, values: Sequence[int]) -> tuple[int, ...]:
    """Returns a shape or an offset in pairs. A scalar is half a pair, and so is refused."""
    return (*values[:-1], _half(name, values[-1] if values else 1))


def in_pairs(view: TensorView) -> TensorView:
    """Returns a float4 shard as PyTorch counts it, and any other as it is."""
    if view.dtype != SINGLE:
        return view
    shape, local_shape = halve(view.name, view.shape), halve(view.name, view.local_shape)
    last = tuple((_half(view.name, start), _half(view.name, stop)) for start, stop in view.ranges[-1])
    return dataclasses.replace(view, dtype=PAIR, shape=shape, local_shape=local_shape, ranges=(*view.ranges[:-1], last))


def shaped(tensor: torch.Tensor, view: TensorView) -> torch.Tensor:
    """Returns the flat bytes in which an attachment gives a float4 shard as pairs, and any other tensor as it is."""
    import torch

    if view.dtype != PAIR or tensor.dtype != torch.uint8 or tuple(tensor.shape) != (view.nbytes,):
        return tensor
    if view.stored_dims:
        raise LayoutError(f"tensor {view.name!r} is float4 and stored transposed, so its bytes are not PyTorch's pairs")
    return tensor.view(getattr(torch, PAIR)).view(view.local_shape)


def cuts_of_elements(name: str, pairs: int, cuts: Cuts, mesh: Mapping[str, int]) -> Cuts:
    """Returns cuts of a dim's elements that give each coordinate what `cuts` give it of the dim's pairs."""
    axes = sorted({axis for cut in cuts for axis in cut.axes})
    every = [dict(zip(axes, coords, strict=True)) for coords in itertools.product(*(range(mesh[axis]) for axis in axes))]
    want = [tuple((2 * start, 2 * stop) for start, stop in _geometry.ranges(pairs, cuts, mesh, coords)) for coords in every]
    for candidate in cuts, tuple(cut._replace(unit=2) for cut in cuts):
        if want == [_geometry.ranges(2 * pairs, candidate, mesh, coords) for coords in every]:
            return candidate
    raise LayoutError(f"tensor {name!r}: no sharding cuts float4 elements as {_geometry.text(cuts)} cuts {pairs} pairs of them")
