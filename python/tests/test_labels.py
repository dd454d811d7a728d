"""Holds the reading of PyTorch's labels against what PyTorch was recorded doing."""

import itertools
import json
import os
import re
import types
from pathlib import Path

import pytest
import torch
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from distattr import LayoutError, _placements


def placement(kind, arguments):
    numbers = [int(n) for n in re.findall(r"-?\d+", arguments)]
    if kind == "_StridedShard":
        return _StridedShard(numbers[0], split_factor=numbers[1])
    return Shard(*numbers) if kind == "Shard" else Partial(arguments) if kind == "Partial" else Replicate()


def published(case, held):
    """Returns each rank's ranges as publishing would state them, or None for a refusal."""
    shape, names = case["mesh"]["shape"], case["mesh"]["names"]
    placements = [placement(*found) for found in re.findall(r"(\w+)\(([^)]*)\)", case["placements"])]
    ranks = []
    for coords, dims in zip(itertools.product(*map(range, shape)), held, strict=True):
        ids = torch.tensor(case["mesh"]["process_ids"]).view(shape)
        grid = _placements.Grid(types.SimpleNamespace(mesh_dim_names=names, shape=shape, mesh=ids, get_coordinate=lambda c=coords: c))
        local = torch.empty([sum(stop - start for start, stop in ranges) for ranges in dims], device="meta")
        tensor = types.SimpleNamespace(placements=placements, ndim=local.ndim, shape=case["shape"], _spec=None, _local_tensor=local)
        try:
            ranks.append([(grid.held(case["shape"], layout), fits) for layout, fits in _placements.readings("w", tensor, grid)[0]])
        except LayoutError:
            assert "unsorted_axis" in case["tags"]
            return None
    possible = [[ranges for ranges, _ in reading] for reading in zip(*ranks, strict=True) if all(fits for _, fits in reading)]
    assert possible
    return json.loads(json.dumps(possible[0])) if len(possible) == 1 else None


def test_right_or_refused():
    if not os.environ.get("DISTATTR_CORPUS"):
        pytest.skip("set DISTATTR_CORPUS to the corpus folder to run this")
    for line in Path(os.environ["DISTATTR_CORPUS"], "data/layout/torch.jsonl").read_text().splitlines():
        case = json.loads(line)
        truths = [[rank["ranges"] for rank in case["ranks"]]]
        if "fully_shard_dim0" in case:
            truths.append([[rows, *dims[1:]] for rows, dims in zip(case["fully_shard_dim0"], truths[0], strict=True)])
        for truth in truths:
            got = published(case, truth)
            assert got == truth or got is None and ("unsorted_axis" in case["tags"] or {"strided", "uneven"} <= set(case["tags"])), case
