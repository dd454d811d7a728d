"""Finds the part of a tensor that some boxes leave uncovered."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple


class Box(NamedTuple):
    offset: tuple[int, ...]
    shape: tuple[int, ...]


def gaps(shape: Sequence[int], boxes: Collection[Box]) -> list[Box]:
    """Returns boxes that cover the rest of a tensor. The given ones lie inside it, and do not overlap."""
    if sum(math.prod(box.shape) for box in boxes) == math.prod(shape):
        return []
    rest = [Box((0,) * len(shape), tuple(shape))]
    # Taken in order, interleaved rows leave few pieces at any time.
    for box in sorted(boxes):
        rest = [piece for gap in rest for piece in _without(gap, box)]
    return rest


def _without(whole: Box, hole: Box) -> Iterator[Box]:
    spans = [(start, start + size) for start, size in zip(*whole, strict=True)]
    shared = [(max(low, start), min(high, start + size)) for (low, high), start, size in zip(spans, *hole, strict=True)]
    if any(start >= stop for start, stop in shared):
        yield whole
        return
    for dim, ((low, high), (start, stop)) in enumerate(zip(spans, shared, strict=True)):
        for side in (low, start), (stop, high):
            if side[0] < side[1]:
                piece = [*shared[:dim], side, *spans[dim + 1 :]]
                yield Box(tuple(a for a, _ in piece), tuple(b - a for a, b in piece))
