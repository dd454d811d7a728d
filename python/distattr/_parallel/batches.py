"""Notices ranks that are given different batches, as a DistributedSampler would give them."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from .._errors import InvalidArgument
from .world import World

#: At most about so many elements of an input are looked at.
_SAMPLE = 1 << 16
#: The share of a sample's norm by which two ranks' digests may differ. Each rank may have computed a float input for itself.
_FLOAT_TOLERANCE, _INTEGER_TOLERANCE = 1e-3, 1e-9


class BatchCheck:
    """Compares the ranks' whole inputs at calls 1, 2, 4, 8 and so on, since that makes the host wait for the device."""

    def __init__(self, world: World) -> None:
        self._world, self._passed = world, 0

    def check(self, inputs: Mapping[str, torch.Tensor]) -> None:
        """Raises on every rank if an input differs between them. Every rank calls this."""
        is_due = (self._passed + 1).bit_count() == 1
        if is_due and self._world.size > 1:
            digests = self._world.gather([_digest(tensor) for tensor in inputs.values()])
            for rank, theirs in enumerate(digests):
                for name, (first, margin), (value, _) in zip(inputs, digests[0], theirs, strict=True):
                    if not abs(value - first) <= margin:
                        raise InvalidArgument(
                            f"the input {name!r} differs between ranks 0 and {rank}. Every rank passes the same whole batch, and the "
                            "module takes its own part, so use no DistributedSampler, and seed the data alike. Or pass local='inputs', "
                            "and give each rank the part that ranges() names"
                        )
        self._passed += 1


def _digest(tensor: torch.Tensor) -> tuple[float, float]:
    """Returns a sum of some elements, weighted so that their order counts, and how far it may be from another rank's."""
    flat = tensor.detach().reshape(-1)
    # An odd step reaches every column of a matrix whose width is a power of two.
    sample = flat[:: flat.numel() // _SAMPLE | 1].cpu()
    values = (sample.abs() if sample.is_complex() else sample).double().nan_to_num(0, 0, 0)
    # A mask may hold the least number of its type, whose square overflows, and which would drown all the others.
    values = values.asinh()
    weights = torch.arange(len(values), dtype=torch.float64, device="cpu").square().cos()
    tolerance = _FLOAT_TOLERANCE if tensor.is_floating_point() or tensor.is_complex() else _INTEGER_TOLERANCE
    return float(values @ weights), tolerance * float(values.norm())
