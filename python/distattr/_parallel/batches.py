"""Notices ranks that are given different batches, as a DistributedSampler would give them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping

import torch

from .._errors import InvalidArgument
from .world import World

#: At most about so many elements of an input are looked at, in so many sums.
_SAMPLE, _SUMS = 1 << 12, 4
#: The share by which two ranks' elements may differ. Each rank may have computed a float input for itself.
_FLOAT_TOLERANCE, _INTEGER_TOLERANCE = 1e-3, 1e-9


class BatchCheck:
    """Compares the ranks' whole inputs only at calls 1, 2, 4, 8 and so on, since that makes the host wait for the device."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._passed: Counter[int] = Counter()

    def check(self, inputs: Mapping[str, torch.Tensor], mode: int) -> None:
        """Raises on every rank if an input differs between them. Each mode's calls count apart, as validation has a loader of its own."""
        is_due = (self._passed[mode] + 1).bit_count() == 1
        if is_due and self._world.size > 1:
            # A stage of a pipeline may pass a meta tensor for what it does not read.
            own = self._world.together(lambda: {name: _digest(tensor) for name, tensor in inputs.items() if not tensor.is_meta})
            first: dict[str, tuple[int, list[float]]] = {}
            for rank, digests in enumerate(self._world.gather(own)):
                for name, (sums, margin) in digests.items():
                    first_rank, first_sums = first.setdefault(name, (rank, sums))
                    if math.dist(sums, first_sums) > margin:
                        raise InvalidArgument(
                            f"the input {name!r} differs between ranks {first_rank} and {rank}. Every rank passes the same whole batch, "
                            "and the module takes its own part, so use no DistributedSampler, and seed the data alike. Or pass "
                            "local='inputs', and give each rank the part that ranges() names"
                        )
        self._passed[mode] += 1


def _digest(tensor: torch.Tensor) -> tuple[list[float], float]:
    """Returns a few sums of some elements, weighted so that their order counts, and how far those may be from another rank's."""
    if not tensor.numel():
        return [], 0
    # An odd step reaches every column of a matrix whose width is a power of two. Indexing does not copy an expanded tensor.
    positions = torch.arange(0, tensor.numel(), tensor.numel() // _SAMPLE | 1, device=tensor.device)
    whole = torch.atleast_1d(tensor.detach())
    sample = whole[torch.unravel_index(positions, whole.shape)].cpu()
    # asinh makes a large element's relative error an absolute one, so that a mask's huge values do not drown the others.
    values = (sample.abs() if sample.is_complex() else sample).double().nan_to_num(0, 0, 0).asinh()
    weights = torch.randn(_SUMS, len(values), dtype=torch.float64, device="cpu", generator=torch.Generator().manual_seed(0))
    tolerance = _FLOAT_TOLERANCE if tensor.is_floating_point() or tensor.is_complex() else _INTEGER_TOLERANCE
    return (weights @ values).tolist(), tolerance * math.sqrt(_SUMS) * float(values.tanh().norm())
