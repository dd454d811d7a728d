"""Proves plans of routed experts."""

import functools
import gzip
import io
import os
import re
import zipfile

import numpy as np
import pytest
import torch
from aten_model import AtenModel
from expert_modules import CHOSEN, EXPERTS, TOKENS, WIDTH, Experts, Loss
from exports import export_module, saved
from plans import MESHES, random_plan, some_variables

SORTED = [Experts.sorted, Experts.scattered, Experts.sorted_twice]
WAYS = [*SORTED, Experts.batched, Experts.dense]
INPUT = (torch.zeros(4, TOKENS // 4, WIDTH),)
BY_EXPERT = {"*{up,down}": "[e, _, _]"}
INSIDE = {"*up": "[e, t(blocks=2), _]", "*down": "[e, t, _]"}
every_way = pytest.mark.parametrize("way", WAYS, ids=lambda way: way.__name__)


@functools.cache
def export(way, joint=False):
    if not joint:
        return export_module(Experts(way), INPUT)
    # Only in bfloat16 has a grouped product a backward pass that exports. The graph is then made one in float32.
    archive = zipfile.ZipFile(io.BytesIO(saved(Loss(way).bfloat16(), [INPUT[0].bfloat16()], joint)))
    text = archive.read(next(name for name in archive.namelist() if name.endswith("models/model.json")))
    return AtenModel(gzip.compress(re.sub(rb'("dtype"|"as_scalar_type"): 13\b', rb"\1: 7", text)), np.random.default_rng(3))


def bytes_by_kind(run):
    return {c["kind"]: int(c["recvBytes"]) for c in run.summary["collectives"]}


def moved(run):
    """The names of the tensors that some rank's moves communicate."""
    program = run.ranks[0].program
    moves = [i["move"] for i in program["instructions"] if "move" in i]
    return {move["input"] for move in moves if any(step["group"] for step in program["routes"][move["route"]]["steps"])}


@every_way
def test_tokens_stay_on_their_rank(way, prove):
    run = prove(export(way), {"mesh": "d=4", "shard": {"x": "[d, _, _]"}})
    assert bytes_by_kind(run) == ({"all_reduce": 2 * EXPERTS * 4 * 3 // 4} if way is Experts.scattered else {})
    assert run.summary["opsWithoutRule"] == 0 and not run.ranks[0].program["warnings"]


@pytest.mark.parametrize("way", WAYS[:-1], ids=lambda way: way.__name__)
def test_tokens_go_out_and_back(way, prove):
    spec = {"mesh": "e=2", "shard": {"x": "[e, _, _]", **BY_EXPERT}}
    run = prove(export(way), spec)
    one_way = TOKENS * CHOSEN * WIDTH * 4 // 4
    assert 2 * one_way < bytes_by_kind(run)["all_to_all"] < 3 * one_way  # some counts, and for biases the experts of the rows
    assert moved(run) <= {"histc"}
    uneven = prove(export(way), {**spec, "imbalance": 1.5})
    counts = (EXPERTS // 2 + 1) * 4
    assert bytes_by_kind(uneven)["all_to_all"] - counts == 1.5 * (bytes_by_kind(run)["all_to_all"] - counts)
    assert int(uneven.summary["activationBytes"]) >= int(run.summary["activationBytes"])


@every_way
@pytest.mark.parametrize("tokens", ["[e, _, _]", "[_, _, _]", "[e*t, _, _]", "[t, e, _]", "[e(sizes=1+3), _, _]"])
def test_no_weight_moves(way, tokens, prove):
    run = prove(export(way), {"mesh": "e=2,t=2", "shard": {"x": tokens, **INSIDE}})
    assert not moved(run) & {"up", "down", "transpose"}


@every_way
@pytest.mark.parametrize("joint", [False, True])
def test_under_random_shardings(way, joint, prove):
    model, rng, features = export(way, joint), np.random.default_rng(6), set()
    for mesh in MESHES[:5] * int(os.environ.get("DISTATTR_SEEDS", "2")):
        spec = random_plan(mesh, some_variables(model, rng, 0.7, 0.05), rng)
        if rng.random() < 0.7:  # the first pattern that matches wins
            spec["shard"] = {"*up": "[x, y, _]" if "y" in mesh else "[x(balanced), _, _]", **spec["shard"]}
        features.update(prove(model, spec).features())
    assert features >= ({"exchange", "move while away"} if way is not Experts.dense else set())


def test_rows_come_home_to_meet_each_other(prove):
    assert "exchange" in prove(export(Experts.related), {"mesh": "e=2", "shard": {"x": "[e, _, _]", **BY_EXPERT}}).features()


SPOILERS = {
    "by position": lambda rows, order: rows * torch.arange(len(rows))[:, None],
    "running sum": lambda rows, order: rows.cumsum(0),
    "by former place": lambda rows, order: rows * order[:, None],
    "first row": lambda rows, order: rows + rows[0],
    "reversed": lambda rows, order: rows.flip(0),
    "centred": lambda rows, order: rows - rows.mean(0),
}


@pytest.mark.parametrize("spoil", SPOILERS)
def test_rows_whose_order_matters_are_sorted_together(spoil, prove):
    run = prove(export_module(Experts(Experts.sorted, SPOILERS[spoil]), INPUT), {"mesh": "e=2", "shard": {"x": "[e, _, _]", **BY_EXPERT}})
    assert "own order" not in run.features()
    assert "routed experts run on all tokens, since op" in run.ranks[0].program["warnings"][0]
