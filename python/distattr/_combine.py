"""The arithmetic of a move: joining the terms of a partial tensor, and casting."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

_REDUCTIONS = {"sum": "add", "avg": "add", "product": "mul", "max": "maximum", "min": "minimum", "any": "logical_or", "all": "logical_and"}


def combine(reduce: str, terms: Sequence[torch.Tensor]) -> torch.Tensor:
    """Returns the reduction of the terms, and may overwrite the first."""
    import torch

    value = terms[0]
    if reduce == "avg" and value.dtype.itemsize < 4:
        # The sum may overflow float16 where the average does not.
        value = value.float()
    for term in terms[1:]:
        getattr(torch, _REDUCTIONS[reduce])(value, term, out=value)
    if reduce == "avg":
        value /= len(terms)
    return value


@functools.cache
def obstacle(reduce: str, before: torch.dtype, after: torch.dtype, device: torch.device) -> str:
    """Returns why terms of one dtype cannot be reduced and stored as another, or "" if they can."""
    import torch

    if reduce and before.is_floating_point and before.itemsize == 1:
        return f"it is a partial {reduce} in {before}, which is too narrow to finish in; reduce it first, or keep the terms in a wider type"
    if reduce == "avg" and not (before.is_floating_point or before.is_complex):
        return f"it is a partial avg in {before}, which cannot hold an average; reduce it first, or keep the terms as floats"
    # Which kernels exist depends on the device and the release, so a trial is the only sure guide.
    try:
        terms = [torch.empty(2, dtype=before, device=device) for _ in range(2 if reduce else 1)]
        torch.empty(2, dtype=after, device=device).copy_(combine(reduce, terms))
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as e:
        return f"PyTorch cannot turn {f'a partial {reduce} in ' if reduce else ''}{before} into {after} on {device}: {e}"
    return ""
