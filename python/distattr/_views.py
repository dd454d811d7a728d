"""The service's answers as values."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

Ranges = tuple[tuple[int, int], ...]


class Ref(NamedTuple):
    """One version of one program. Version 0 is the active one."""

    name: str
    version: int = 0


def as_ref(program: str | tuple[str, int]) -> Ref:
    return Ref(program) if isinstance(program, str) else Ref(*program)


@dataclass(frozen=True)
class Head:
    """Which versions a program has; 0 means none."""

    name: str
    latest: int
    active: int
    deleted: bool


@dataclass(frozen=True)
class TensorView:
    """One rank's shard of a tensor, under its original name and dim order."""

    name: str
    aliases: tuple[str, ...]
    role: str
    dtype: str
    shape: tuple[int, ...]
    sharding: str
    local_shape: tuple[int, ...]
    #: For each dim, the half-open ranges held, in local order.
    ranges: tuple[Ranges, ...]
    #: From the start of the rank's variable region, in bytes.
    offset: int
    nbytes: int
    #: Dim i in memory is dim stored_dims[i] of the above. Empty if they agree.
    stored_dims: tuple[int, ...]


@dataclass(frozen=True)
class RankView:
    """All that one rank holds at one version."""

    version: int
    rank: int
    tensors: Mapping[str, TensorView]


def ints(values: Iterable[int | str]) -> tuple[int, ...]:
    return tuple(map(int, values))


def head_from(head: Mapping[str, Any]) -> Head:
    return Head(head["name"], int(head["latest"]), int(head["active"]), head["deleted"])


def rank_view_from(answer: Mapping[str, Any]) -> RankView:
    """Reads a message that has `version` and `view`."""
    tensors = {
        t["name"]: TensorView(
            t["name"],
            tuple(t["aliases"]),
            t["role"],
            t["dtype"],
            ints(t["shape"]),
            t["sharding"],
            ints(t["localShape"]),
            tuple([tuple([(int(r["start"]), int(r["stop"])) for r in d["ranges"]]) for d in t["dims"]]),
            int(t["offset"]),
            int(t["bytes"]),
            tuple(t["stored"]["originalDims"]) if t.get("stored") else (),
        )
        for t in answer["view"]["tensors"]
    }
    return RankView(int(answer["version"]), answer["view"]["rank"], tensors)


def by_any_name(view: RankView) -> dict[str, TensorView]:
    """Returns the tensors under their names and their aliases."""
    return {alias: t for t in view.tensors.values() for alias in t.aliases} | dict(view.tensors)
