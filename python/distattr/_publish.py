"""Stores the layout of live tensors."""

from __future__ import annotations

import hashlib
import json
import math
import os
import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from . import _float4, _placements, _state
from ._client import Client, plan_text
from ._errors import LayoutError
from ._group import Group, bytes_of
from ._views import Ref

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup

_SAMPLES = 16
_SETTINGS = (type(None), int, float, complex, str, bytes)


def publish(
    name: str,
    state: _state.State,
    *,
    plan: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    client: Client | None = None,
    group: ProcessGroup | None = None,
    id_offset: int = 0,
    check_replicas: bool = True,
    if_version: int | None = None,
    message: str = "",
) -> Ref:
    """Stores the layout of a state dict, or of a module's, as the next version of a program.

    Every rank of `group` calls this, and all return the same or all raise. No
    weights are sent. A process's id is its global rank plus `id_offset`. `plan`
    adds keys of a plan file, such as `sources`.

    The state may be nested, and hold modules and optimisers. A tensor's name is
    then its keys joined by dots, and settings such as a learning rate are left
    out. A tied weight is stored once, under its first name, with aliases.

    Ranks that have a plain tensor of one name, or DTensors on separate meshes
    of one shape, count as replicas. `check_replicas` compares a sample of their
    elements; turn it off for tensors that are not filled yet.
    """
    ranks = Group(group)
    mine, samples = ranks.together(lambda: _describe(state))
    # Most ranks describe the same thing, which only the first of them need send.
    digest = hashlib.sha256(json.dumps(mine).encode()).hexdigest()
    ids, digests, sampled = zip(*ranks.gather([ranks.global_rank, digest, samples if check_replicas else {}]), strict=True)
    first = {d: i for i, d in reversed(list(enumerate(digests)))}
    sent = ranks.gather(mine if first[digest] == ranks.rank else None)

    def store() -> int:
        if ranks.rank != 0:
            return 0
        program = _program({i: sent[first[d]] for i, d in zip(ids, digests, strict=True)}, dict(zip(ids, sampled, strict=True)), id_offset)
        request = {"name": name, "program": program, "planFile": plan_text(plan), "ifVersion": if_version, "message": message}
        return int((client or Client()).call("PutProgram", **request)["version"])

    return Ref(name, ranks.largest([ranks.together(store)])[0])


def _describe(state: _state.State) -> tuple[dict[str, Any], dict[str, int]]:
    """Returns this rank's tensors, and a checksum of a few elements of each."""
    import torch
    from torch.distributed.tensor import DTensor

    meshes: list[tuple[dict[str, int], list[int]]] = []
    grids: dict[int, tuple[_placements.Grid, int]] = {}
    first_names: dict[tuple[Any, ...], str] = {}
    tensors, samples = {}, {}
    leaves = _state.leaves(state)
    for name, (tensor, role, nested) in leaves.items():
        if not isinstance(tensor, torch.Tensor):
            if role == "state" or (nested and isinstance(tensor, _SETTINGS)):
                continue
            raise LayoutError(f"{name!r} is a {type(tensor).__name__}, not a tensor")
        kind = _kind(name, tensor, role)
        mesh, shardings, fits = None, [_placements.sharding_text([()] * tensor.ndim, {})], [True]
        local = tensor
        if isinstance(tensor, DTensor):
            if id(tensor.device_mesh) not in grids:
                grid = _placements.Grid(tensor.device_mesh)
                grids[id(tensor.device_mesh)] = grid, len(meshes)
                meshes.append((grid.sizes, grid.ids.flatten().tolist()))
            grid, mesh = grids[id(tensor.device_mesh)]
            if grid.coords is None:
                continue
            layouts, partial = _placements.readings(name, tensor, grid)
            if _float4.is_paired(tensor.dtype):
                for dims, _ in layouts:
                    dims[-1] = _float4.cuts_of_elements(name, tensor.shape[-1], dims[-1], grid.sizes)
            shardings, fits = [_placements.sharding_text(dims, partial) for dims, _ in layouts], [fit for _, fit in layouts]
            local = tensor._local_tensor
        # A state dict holds detached copies, so a tie shows only in the memory.
        memory = local.untyped_storage()._cdata, local.storage_offset(), local.stride()
        first_name = first_names.setdefault((memory, tensor.dtype, tensor.shape, role, mesh, *shardings), name)
        tensors[name] = {"kind": kind, "mesh": mesh, "shardings": shardings, "fits": fits, "firstName": first_name}
        if not local.is_meta:
            samples[name] = _checksum(_float4.as_bytes(local.detach()))
    return {"meshes": meshes, "tensors": tensors}, samples


def _kind(name: str, tensor: torch.Tensor, role: str) -> dict[str, Any]:
    dtype, shape = str(tensor.dtype), list(tensor.shape)
    if _float4.is_paired(tensor.dtype):
        if not shape or (shape[-1] > 1 and tensor.stride(-1) != 1):
            raise LayoutError(f"tensor {name!r} is float4 but a scalar or transposed, so its pairs do not lie along a last dim")
        dtype, shape = _float4.SINGLE, [*shape[:-1], 2 * shape[-1]]
    return {"name": name, "dtype": dtype, "shape": shape, "role": role}


def _checksum(tensor: torch.Tensor) -> int:
    per_dim = math.ceil(_SAMPLES ** (1 / max(tensor.ndim, 1)))
    return zlib.crc32(bytes_of(tensor[tuple(slice(None, None, max(size // per_dim, 1)) for size in tensor.shape)]))


def _program(described: dict[int, Any], samples: dict[int, dict[str, int]], id_offset: int) -> dict[str, Any]:
    """Joins the descriptions of all ranks."""
    holders: dict[str, list[int]] = {}
    for rank, description in described.items():
        for name in description["tensors"]:
            holders.setdefault(name, []).append(rank)
    if not holders:
        raise LayoutError("there are no tensors to publish")
    meshes: dict[tuple[str, tuple[int, ...]], int] = {}
    # Names are of one weight if the same ranks have them, and each of those in one memory.
    variables: dict[tuple[tuple[int, str], ...], dict[str, Any]] = {}
    for name, ranks in holders.items():
        entries = [described[rank]["tensors"][name] for rank in ranks]
        sharding = _sharding(name, ranks, entries)
        axes, copies = _copies(name, {rank: described[rank] for rank in ranks})
        for replicas in zip(*copies, strict=True):
            if len({samples[rank][name] for rank in replicas if name in samples[rank]}) > 1:
                raise LayoutError(
                    f"tensor {name!r} differs between ranks {list(replicas)[:8]}, whose tensors do not say that they are cut. "
                    "Make it a DTensor on a mesh of all of them, leave it out, or pass check_replicas=False"
                )
        if len(copies) > 1 or not axes:
            axes = {next(n for n in ("replica" + "_" * i for i in range(99)) if n not in axes): len(copies)} | axes
        mesh = ",".join(f"{axis}={size}" for axis, size in axes.items()), tuple(i + id_offset for ids in copies for i in ids)
        weight = tuple((rank, entry["firstName"]) for rank, entry in zip(ranks, entries, strict=True))
        if weight in variables:
            variables[weight]["aliases"].append(name)
        else:
            attr = {"mesh": meshes.setdefault(mesh, len(meshes)), "sharding": sharding}
            variables[weight] = entries[0]["kind"] | {"aliases": [], "distAttr": attr}
    return {"meshes": [{"axes": axes, "processIds": ids} for axes, ids in meshes], "vars": list(variables.values())}


def _sharding(name: str, ranks: list[int], entries: list[Any]) -> str:
    """Returns the one reading of a tensor's label that fits every rank's local shape."""
    first = entries[0]
    for rank, entry in zip(ranks, entries, strict=True):
        if entry["kind"] != first["kind"] or entry["shardings"] != first["shardings"]:
            a, b = (f"{e['kind']['dtype']}{e['kind']['shape']} as {e['shardings'][0]}" for e in (first, entry))
            raise LayoutError(f"tensor {name!r} is {a} on rank {ranks[0]}, but {b} on rank {rank}")
    possible: list[str] = [text for i, text in enumerate(first["shardings"]) if all(entry["fits"][i] for entry in entries)]
    if not possible:
        raise LayoutError(
            f"tensor {name!r}: the local shapes are not those of {first['kind']['shape']} as {' or '.join(first['shardings'])}"
        )
    if len(possible) > 1:
        raise LayoutError(
            f"tensor {name!r}: on {first['kind']['shape']}, PyTorch uses its placements both for {' and for '.join(possible)}, "
            "and the local shapes do not tell which; pad it to a multiple of the ranks"
        )
    return possible[0]


def _copies(name: str, described: dict[int, Any]) -> tuple[dict[str, int], list[list[int]]]:
    """Returns the axes of a tensor's mesh, and the ids of each separate mesh that holds it whole."""
    copies, shapes, seen = [], [], set()
    for rank, description in described.items():
        index = description["tensors"][name]["mesh"]
        axes, ids = ({}, [rank]) if index is None else description["meshes"][index]
        shapes.append(axes)
        if rank not in seen:
            copies.append(ids)
            seen.update(ids)
    if any(list(axes.items()) != list(shapes[0].items()) for axes in shapes) or sum(map(len, copies)) != len(seen):
        raise LayoutError(f"tensor {name!r} lies on meshes that overlap, or differ in their dims")
    if absent := sorted(seen - described.keys()):
        raise LayoutError(f"tensor {name!r} has shards on ranks {absent[:8]}, which lack it or are not in the group")
    return shapes[0], copies
