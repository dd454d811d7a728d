"""Proves plans of torch.export's forward and joint graphs."""

import functools
import re

import numpy as np
import pytest
from aten_model import AtenModel
from exports import export_module
from plans import LLAMA_PLANS, MESHES, random_plan, some_variables
from torch_modules import INPUTS, Branches, Fused, Gradients, Lookups, Noise, Shapes, Statistics, Text, ViewWrites, Vision, Writes
from whole import Run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning")


@functools.cache
def export(module, joint=False):
    return export_module(module(), INPUTS[module], joint)


@pytest.mark.parametrize("plan", LLAMA_PLANS)
def test_tiny_llama_joint(plan, testdata, prove):
    spec = LLAMA_PLANS[plan]
    run = prove(AtenModel((testdata / "tiny-llama.joint.json.gz").read_bytes(), np.random.default_rng(3)), spec)
    assert run.summary["opsWithoutRule"] == 0
    assert "shard" not in spec or run.cut_ops().count("aten.mm.default") >= 40
    assert ("send" in run.features()) == ("pipeline" in spec)


@pytest.mark.parametrize("stage", [1, 2])
def test_the_gradients_that_an_optimizer_scatters(stage, testdata, prove):
    spec = {**LLAMA_PLANS["data and tensor"], "optimizer": {"kind": "sgd", "shard": ["dp"], "stage": stage}}
    run = prove(AtenModel((testdata / "tiny-llama.joint.json.gz").read_bytes(), np.random.default_rng(3)), spec)
    assert {c["kind"]: c["count"] for c in run.summary["collectives"]}["reduce_scatter"] == 21


def test_the_gradient_of_a_fused_weight_stays_in_segments(prove):
    run = prove(export(Fused, joint=True), {"mesh": "tp=2", "shard": {"qkv.weight": "[8@tp + 4@tp + 4@tp, _]"}})
    assert [(c["kind"], c["count"]) for c in run.summary["collectives"]] == [("all_reduce", 1)]  # the loss
    assert run.cut_ops().count("aten.slice_scatter.default") == 3


def is_free(module, name):
    """Whether a tensor may have any sharding. The result of a write or of a body has that of another, and views stay whole."""
    if module is ViewWrites:
        return bool(re.fullmatch(r"x|first\..*|second\..*|mul(_\d)?|add(_\d)?", name))
    return not re.search(r"_$|__\d$|graph_\d\.|^submod", name)


@pytest.mark.parametrize(
    ("module", "joint", "needed"),
    [
        (Vision, False, {"send", "all_to_all", "empty shard"}),
        (Vision, True, {"send", "reduce_scatter"}),
        (Text, False, {"send", "lookup"}),
        (Text, True, {"send", "lookup"}),
        (Statistics, False, {"batch_norm", "mean_loss", "assignment"}),
        (Statistics, True, {"batch_norm"}),
        (Gradients, False, {"batch_norm_gradient", "mean_loss"}),
        (Shapes, False, {"min", "product", "any", "all"}),
        (Shapes, True, {"permute"}),
        (Lookups, False, {"lookup"}),
        (Lookups, True, {"lookup"}),
        (Writes, False, {"copy", "assignment"}),
        (ViewWrites, False, {"slice"}),
        (Branches, False, {"send"}),
    ],
)
def test_modules_under_random_shardings(module, joint, needed, prove):
    model = export(module, joint)
    rng = np.random.default_rng(4)
    cut, features = set(), set()
    # A pipeline may split between a tensor and a write into its view, which cannot be run.
    meshes = [mesh for mesh in MESHES if module is not ViewWrites or "pp" not in mesh]
    for mesh in meshes * 4:
        shapes = {name: shape for name, shape in some_variables(model, rng, 0.4, 0.1).items() if is_free(module, name)}
        run = prove(model, random_plan(mesh, shapes, rng))
        assert run.summary["opsWithoutRule"] == 0, run.ranks[0].program["warnings"]
        cut.update(run.cut_ops())
        features.update(run.features())
    assert len(cut) >= (10 if module in (Vision, Text) else 5)
    assert features >= needed


@pytest.mark.parametrize("sharding", ["[x, _]", "[x, y]", "[_, 16@_ + 32@x]"])
def test_replicas_draw_the_same_numbers_and_shards_others(sharding, lower):
    model = export(Noise)
    spec = {"mesh": "x=2,y=2", "shard": dict.fromkeys(["x", *model.results], sharding)}
    run = Run(model, spec["mesh"], lower(model, spec)[1])
    run.start(np.random.default_rng(0))
    run.run()
    for name, whole in run.together(lambda rank: rank.fetch())[0].items():
        run.check(name, whole, lambda rank, name=name: rank.array(name))
        first, other = (run.ranks[k].array(name) for k in (0, 2))
        assert ((first > 0) != (other > 0)).any() if name != "rand_like" else (first != other).any()
