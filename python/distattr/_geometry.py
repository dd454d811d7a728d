"""Shard geometry for the part of the notation that DTensors can express.

It exists to check labels: a sharding and a list of placements are taken for the
same only if they put the same indexes on every coordinate.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from ._views import Ranges


class Cut(NamedTuple):
    """One cut of a dim over some axes, the first of them major."""

    axes: tuple[str, ...]
    blocks: int = 1
    unit: int = 1
    balanced: bool = False


Cuts = tuple[Cut, ...]

_CUT = re.compile(r"(\w+(?:\*\w+)*)(?:\(((?:blocks=\d+|unit=\d+|balanced| )*)\))?")


def parse(sharding: str) -> tuple[list[Cuts], dict[str, str]] | None:
    """Returns each dim's cuts and each partial axis's reduction, or None for any other notation."""
    whole = re.fullmatch(r"\[(.*)\](?: partial\(([\w= ]*)\))?", sharding)
    if not whole:
        return None
    dims: list[Cuts] = []
    for text in whole[1].split(", ") if whole[1] else []:
        cuts = []
        for part in [] if text in ("_", "auto") else text.split("/"):
            if not (cut := _CUT.fullmatch(part)):
                return None
            options = dict(option.partition("=")[::2] for option in (cut[2] or "").split())
            axes = tuple(cut[1].split("*"))
            cuts.append(Cut(axes, int(options.get("blocks", 1)), int(options.get("unit", 1)), "balanced" in options))
        dims.append(tuple(cuts))
    return dims, {axis: op or "sum" for axis, _, op in (entry.partition("=") for entry in (whole[2] or "").split())}


def text(cuts: Cuts) -> str:
    """Writes cuts that are not balanced."""
    return "/".join(map(_cut_text, cuts)) or "_"


def _cut_text(cut: Cut) -> str:
    options = " ".join(f"{name}={value}" for name, value in (("blocks", cut.blocks), ("unit", cut.unit)) if value > 1)
    return "*".join(cut.axes) + (f"({options})" if options else "")


def parse_mesh(mesh: str) -> dict[str, int]:
    """Returns the axes of a mesh such as "dp=2,tp=4@8-15"."""
    return {name: int(size) for name, _, size in (axis.partition("=") for axis in mesh.partition("@")[0].split(","))}


def _piece(n: int, cut: Cut, count: int, index: int) -> tuple[int, int]:
    units = -(-n // cut.unit)
    if cut.balanced:
        each, extra = divmod(units, count)
        start, stop = index * each + min(index, extra), (index + 1) * each + min(index + 1, extra)
    else:
        each = -(-units // count)
        start, stop = index * each, (index + 1) * each
    return min(start * cut.unit, n), min(stop * cut.unit, n)


def _select(held: Ranges, wanted: list[tuple[int, int]]) -> Ranges:
    """Returns the indexes that lie at the wanted local positions."""
    out: list[tuple[int, int]] = []
    for low, high in wanted:
        offset = 0
        for start, stop in held:
            first, last = start + max(low - offset, 0), min(start + high - offset, stop)
            if first < last:
                out.append((out.pop()[0] if out and out[-1][1] == first else first, last))
            offset += stop - start
    return tuple(out)


def length(held: Ranges) -> int:
    return sum(stop - start for start, stop in held)


def ranges(size: int, cuts: Cuts, mesh: Mapping[str, int], coords: Mapping[str, int]) -> Ranges:
    """Returns what one coordinate holds of a dim."""
    held: Ranges = ((0, size),) if size else ()
    for cut in cuts:
        n, index = length(held), 0
        for axis in cut.axes:
            index = index * mesh[axis] + coords[axis]
        block, wanted = max(-(-n // cut.blocks), 1), []
        for first in range(0, n, block):
            start, stop = _piece(min(block, n - first), cut, math.prod(mesh[axis] for axis in cut.axes), index)
            wanted.append((first + start, first + stop))
        held = _select(held, wanted)
    return held


@functools.lru_cache(maxsize=4096)
def same(size: int, a: Cuts, b: Cuts, mesh: tuple[tuple[str, int], ...]) -> bool:
    """Reports whether two lists of cuts agree on every coordinate."""
    sizes = dict(mesh)
    axes = sorted({axis for cut in a + b for axis in cut.axes})
    every = (dict(zip(axes, coords, strict=True)) for coords in itertools.product(*(range(sizes[axis]) for axis in axes)))
    return a == b or all(ranges(size, a, sizes, coords) == ranges(size, b, sizes, coords) for coords in every)
