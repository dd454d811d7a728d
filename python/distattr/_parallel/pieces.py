"""The parts of tensors that a rank's program names."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._errors import LayoutError
from .._placements import torch_dtype
from .._views import Ranges, ints

Message = Mapping[str, Any]


def ranges_from(ranges: Iterable[Message]) -> Ranges:
    return tuple((int(r["start"]), int(r["stop"])) for r in ranges)


def dtype_from(name: str) -> torch.dtype:
    dtype = torch_dtype(name)
    if dtype is None:
        raise LayoutError(f"PyTorch has no type {name!r}")
    return dtype


def indexes(ranges: Ranges, device: torch.device) -> torch.Tensor:
    return torch.cat([torch.arange(start, stop, device=device) for start, stop in ranges or [(0, 0)]])


class Piece:
    """Some elements of a tensor: the product of a few ranges along each dim."""

    def __init__(self, dims: Sequence[Ranges]) -> None:
        self.dims = tuple(dims)
        self.shape = tuple(sum(stop - start for start, stop in ranges) for ranges in dims)
        self.size = math.prod(self.shape)
        self._window = tuple(slice(*ranges[0]) if len(ranges) == 1 else slice(None) for ranges in dims)
        self._scattered = [dim for dim, ranges in enumerate(dims) if len(ranges) != 1]
        self._indexes: dict[torch.device, list[torch.Tensor]] = {}

    @staticmethod
    def of(dims: Iterable[Message]) -> Piece:
        return Piece([ranges_from(dim["ranges"]) for dim in dims])

    def take(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the piece, as a view if it has one range in each dim."""
        if tensor.shape == self.shape:
            return tensor
        part = tensor[self._window]
        for dim, held in zip(self._scattered, self._indexes_on(tensor.device), strict=True):
            part = part.index_select(dim, held)
        return part

    def put(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        """Writes the piece, from values of its shape or a flat list of them."""
        window = tensor if tensor.shape == self.shape else tensor[self._window]
        if values.shape != self.shape:
            values = values.view(self.shape)
        if not self._scattered:
            window.copy_(values)
            return
        front = tuple(range(len(self._scattered)))
        grid = torch.meshgrid(*self._indexes_on(tensor.device), indexing="ij")
        window.movedim(self._scattered, front).index_put_(grid, values.movedim(self._scattered, front))

    def _indexes_on(self, device: torch.device) -> list[torch.Tensor]:
        if device not in self._indexes:
            with torch.inference_mode(False):
                self._indexes[device] = [indexes(self.dims[dim], device) for dim in self._scattered]
        return self._indexes[device]


@dataclass(frozen=True)
class LocalType:
    """What this rank holds of a tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    whole_shape: tuple[int, ...]
    sharding: str
    partial: bool
    #: Where the shard is in the whole tensor.
    held: Piece
    #: The part of the shard of which no earlier rank has a copy.
    owned: Piece | None

    @staticmethod
    def of(message: Message) -> LocalType:
        return LocalType(
            dtype_from(message["dtype"]),
            ints(message["shape"]),
            ints(message["wholeShape"]),
            message["sharding"],
            message["partial"],
            Piece.of(message["dims"]),
            Piece.of(message["owned"]["dims"]) if message.get("owned") is not None else None,
        )
