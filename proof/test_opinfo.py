"""Proves ATen's rules on the samples of PyTorch's OpInfo database.

By default it takes a few entries. With DISTATTR_OPINFO=all it takes every one, and checks the figures in docs/formats.md.
"""

import collections
import gzip
import os
import re
import zlib

import numpy as np
import opinfo
import pytest
import torch
from aten_model import AtenModel, names, outputs, read_module
from conftest import ROOT
from plans import random_plan, some_variables
from simulator import operands
from whole import is_cut

pytestmark = pytest.mark.filterwarnings("ignore")

torch.set_num_threads(1)

MESHES = ["x=2", "x=3", "x=2,y=2", "x=4", "x=2,y=3"]
EVERYTHING = os.environ.get("DISTATTR_OPINFO") == "all"
SAMPLES = 48 if EVERYTHING else 8
ENTRIES = opinfo.ENTRIES | opinfo.FOREACH_ENTRIES
# numpy has no such tensors, so the simulator cannot run them.
NOT_SIMULATED = {"chalf", "to_sparse", "torch._scaled_mm"}
CUT, WHOLE, NO_RULE = "cut", "whole", "no rule"


class Samples(AtenModel):
    """An entry's graph. If two runs of it differ, only shapes are compared, and the ops that draw must be marked so."""

    def __init__(self, exported):
        torch.manual_seed(1)
        other = AtenModel(exported.file, None, exported.tensors)
        torch.manual_seed(2)
        super().__init__(exported.file, None, exported.tensors)
        self.nodes = read_module(exported.file)["graph"]["nodes"]
        # An embedding with max_norm writes into its table through a view, so that both stay whole.
        detached = [node for node in self.nodes if ".detach." in node["target"] and "embedding_renorm" in str(self.nodes)]
        self.kept_whole = {name for node in detached for name in outputs(node) + names([node["inputs"][0]["arg"]])}
        self.drawn = {name for name, (array,) in self.history.items() if array.tobytes() != other.history[name][0].tobytes()}
        if self.drawn:
            self.tolerance = 1e30


def random_spec(model, mesh, rng):
    """Shards most inputs, some as partial values, and some results. Those of writes in place lie as their inputs do."""
    shapes = some_variables(model, rng, 0.9, 0.25)
    shapes = {name: shape for name, shape in shapes.items() if not re.search(r"_$|__\d+$", name) and name not in model.kept_whole}
    floats = [name for name, array in model.given.items() if array.dtype.kind == "f" and name.startswith("x_")]
    spec = random_plan(mesh, shapes, rng, [name for name in floats if name not in model.written])
    if mesh != "x=2":  # a mean of more terms is rounded, which upsets a comparison with an equal number
        spec["shard"] = {name: sharding.replace("=avg", "") for name, sharding in spec["shard"].items()}
    return spec


def check_draws(model, run):
    for local in run.ranks[0].ops_run:
        given, taken = ({name.partition("~")[0] for name in operands(local["op"], side)} for side in ("outputs", "inputs"))
        if given & model.drawn and not taken & model.drawn:
            assert "randomStream" in local, f"{local['op']['type']} draws numbers, and the program does not say so"


def runs_cut(name, run):
    """Whether an op of the entry's own ran on shards, or the entry leaves no op."""
    incidental = ("aten._assert", "aten.clone") if name != "clone" else ()
    ops = [(rank, local["op"]) for rank in run.ranks for local in rank.ops_run if not local["op"]["type"].startswith(incidental)]
    return not ops or any(is_cut(rank, var) for rank, op in ops for var in operands(op, "inputs") + operands(op, "outputs") if var)


def prove_entry(name, prove, lower):
    """Returns how the entry fares, or None if it does not export."""
    exported = opinfo.export(ENTRIES[name], SAMPLES if name in opinfo.ENTRIES else 6)
    if exported is None:
        return None
    if name in NOT_SIMULATED or b"as_expr" in gzip.decompress(exported.file):
        assert lower(exported, {"mesh": "x=2"})[0]["opsWithoutRule"] > 0, f"{name} has a rule that is not proved"
        return NO_RULE
    model = Samples(exported)
    rng = np.random.default_rng([zlib.crc32(name.encode()), int(os.environ.get("DISTATTR_SEED", "0"))])
    outcome = WHOLE
    # An entry with few samples gets more plans.
    for mesh in MESHES * (2 if exported.calls < 8 else 1) if EVERYTHING else MESHES[:3]:
        run = prove(model, random_spec(model, mesh, rng))
        check_draws(model, run)
        if runs_cut(name, run):
            outcome = CUT
    return NO_RULE if exported.depends_on_data or run.summary["opsWithoutRule"] else outcome


def documented(label):
    """The entries in a row of the table in docs/formats.md, and the number that it gives."""
    (row,) = [line for line in (ROOT / "docs" / "formats.md").read_text().splitlines() if line.startswith(f"| {label}")]
    return set(re.findall(r"`([^`]+)`", row)), int(row.split("|")[2])


@pytest.mark.parametrize("name", list(ENTRIES)[:: 1 if EVERYTHING else 12])
def test_entry(name, prove, lower, outcomes):
    outcomes[name] = prove_entry(name, prove, lower)
    if name in opinfo.ENTRIES and outcomes[name]:
        # The few samples of a quick run may miss the one that has no rule. A whole run compares the lists.
        assert outcomes[name] != NO_RULE or name in documented("No rule")[0]


@pytest.fixture(scope="module")
def outcomes():
    return {}


@pytest.mark.skipif(not EVERYTHING, reason="it needs every entry")
def test_the_documented_shares(outcomes):
    found = collections.defaultdict(set)
    for name in opinfo.ENTRIES:
        found[outcomes.get(name, "failed")].add(name)
    exporting = opinfo.ENTRIES.keys() - found[None]
    dtensor = sum(opinfo.dtensor_covers(ENTRIES[name], SAMPLES) for name in exporting)
    print(f"{len(exporting)} of {len(opinfo.ENTRIES)} export, {len(found[CUT])} are cut, and DTensor covers {dtensor}")
    print(*(f"{outcome}: {sorted(found[outcome])}" for outcome in (WHOLE, NO_RULE, None, "failed")), sep="\n")
    assert documented("No rule") == (found[NO_RULE], len(found[NO_RULE]))
    assert documented("A rule that keeps") == (found[WHOLE], len(found[WHOLE]))
    assert documented("A rule that was proved")[1] == len(found[CUT])
    assert documented("DTensor")[1] == dtensor
