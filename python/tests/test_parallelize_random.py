"""Seeded random plans train as the unsharded model does, and no collective of theirs can be spared.

DISTATTR_SEEDS=200 runs the full set, and DISTATTR_SEEDS=17-18 one seed.
"""

import copy
import functools
import json
import os
import random
import warnings
from unittest import mock

import models
import pytest
import torch
import torch.distributed as dist
import training

import distattr
from distattr._parallel import steps
from distattr._parallel.export import Skeleton

SEEDS = range(*map(int, os.environ.get("DISTATTR_SEEDS", "15").split("-")))
SETTINGS = {"llama": {"layers": 1}, "gpt2": {"layers": 1}, "bert": {"layers": 1}, "cnn": {}, "odd": {}}
RECOMPUTED = {
    "llama": ["*", "*.layers.*", "*.{self_attn,mlp,norm}"],
    "gpt2": ["*", "*.h.*", "*.{attn,c_fc,ln_f}"],
    "bert": ["*", "*.layer.*", "*.{self,output,cls}"],
    "cnn": ["*", "*.{1,2}", "block"],
    "odd": ["*", "{embed,head}"],
}
# Each mesh with the ways to deal its ranks to cuts.
MESHES = {
    "x=4": [["x"], ["x:2", "x:2:2"]],
    "x=2,y=2": [["x", "y"]],
    "pp=2,x=2": [["x"]],
    "x=2,pp=2": [["x"]],
}

_exports = {}
_export = Skeleton.export


def export_once(name, skeleton, example):
    """Exporting takes most of a test's time, and does not depend on the plan."""
    key = name, tuple(tensor.shape for tensor in example.tensors().values())
    if key not in _exports:
        _exports[key] = _export(skeleton, example)
    return _exports[key]


@functools.cache
def tensors_of(name):
    """Returns the shapes of a model's inputs and weights, and those of its activations."""
    model, batches = models.make(name, **SETTINGS[name])
    exported = torch.export.export(model, batches(0))
    values = {node.name: node.meta.get("val") for node in exported.graph.nodes}
    given = {
        **{name: values[name] for name in exported.graph_signature.user_inputs},
        **dict(model.named_parameters()),
        **dict(model.named_buffers()),
    }
    made = {node.name: values[node.name] for node in exported.graph.nodes if node.op == "call_function"}
    return given, {name: value for name, value in made.items() if isinstance(value, torch.Tensor) and value.ndim}


def random_sharding(tensor, parts, rng, may_be_partial):
    dims, partial = [[] for _ in tensor.shape], []
    for part in rng.sample(parts, len(parts)):
        if may_be_partial and rng.random() < 0.1:
            partial.append(part)
        elif dims and rng.random() < 0.75:
            rng.choice(dims).append(part + rng.choice(["", "", "", "", "(balanced)", "(blocks=2)", "(unit=3)", "(unit=16)"]))
    texts = ["/".join(cuts) or "_" for cuts in dims]
    for dim, (size, cuts) in enumerate(zip(tensor.shape, dims, strict=True)):
        if cuts and size > 8 and rng.random() < 0.25:
            first = rng.randrange(1, size)
            texts[dim] = f"{first}@{texts[dim]} + {size - first}@{'/'.join(cuts[: rng.randrange(len(cuts) + 1)]) or '_'}"
    return f"[{', '.join(texts)}]" + (f" partial({' '.join(partial)})" if partial else "")


def random_plan(name, rng):
    mesh = rng.choice(list(MESHES))
    parts = rng.choice(MESHES[mesh])
    given, made = tensors_of(name)
    stated = {name: (tensor, False) for name, tensor in given.items() if rng.random() < 0.45}
    stated |= {name: (made[name], made[name].is_floating_point()) for name in rng.sample(sorted(made), rng.randrange(5))}
    plan = {"mesh": mesh, "shard": {name: random_sharding(tensor, parts, rng, partial) for name, (tensor, partial) in stated.items()}}
    if "pp" in mesh:
        # Batch norm, and a buffer that adds up means, would see each microbatch alone.
        plan["pipeline"] = {"axis": "pp", "microbatches": 1 if name in ("cnn", "odd") else rng.choice([1, 2, 4])}
    if rng.random() < 0.3:
        plan["fsdp"] = ["x"]
    if rng.random() < 0.3:
        plan["optimizer"] = {"kind": "sgd", "shard": ["x"]}
    if rng.random() < 0.3:
        plan["process_ids"] = rng.sample(range(4), 4)
    if rng.random() < 0.3:
        plan["bucket"] = rng.choice(["0", "2KiB"])
    if rng.random() < 0.5:
        plan["recompute"] = rng.choice(RECOMPUTED[name])
    if "pp" in mesh and rng.random() < 0.5:
        plan["pipeline"] |= {"chunks": 2, "schedule": rng.choice(["1f1b", "gpipe"])}
    if "pp" not in mesh and name not in ("cnn", "odd") and rng.random() < 0.3:
        plan["microbatches"] = 2
    if "optimizer" in plan:
        plan["optimizer"]["stage"] = rng.choice([1, 2])
    return plan


def check_seed(seed):
    name, rng = list(SETTINGS)[seed % len(SETTINGS)], random.Random(seed)
    with mock.patch.object(Skeleton, "export", lambda skeleton, example: export_once(name, skeleton, example)), warnings.catch_warnings():
        while True:
            plan = random_plan(name, rng)
            try:
                return plan, training.check_plan(name, plan, SETTINGS[name])
            except distattr.InvalidArgument as error:
                # The draw named a tensor that is written through a view, or gave two names of one tensor different cuts.
                if not any(text in str(error) for text in ("must stay whole", "are one value")):
                    raise AssertionError(json.dumps(plan)) from error
            except Exception as error:
                raise AssertionError(json.dumps(plan)) from error


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_plan(ranks, seed):
    for plan, (received, planned) in ranks(check_seed, seed):
        assert received == planned, plan


def survivors(name, plan):
    """Drops, and then doubles, each collective of a step in turn. Returns their number, and the faults that training does not notice."""
    model, batches = models.make(name, **SETTINGS[name])
    parallel = distattr.parallelize(model, batches(0), plan)
    first, real, kinds = copy.deepcopy(model.state_dict()), steps.start, []

    def passes(target, factor):
        """A dropped call brings nothing from the other ranks, and a doubled one brings it twice."""
        calls = iter(range(10**6))

        def start(group, tensors):
            if next(calls) != target:
                kinds.append(group[0].kind)
                return real(group, tensors)
            own, whole = [], real(group, tensors)()
            for member in group[0].group:
                alone = real(group, [tensor * (member == dist.get_rank()) for tensor in tensors])()
                own = alone if member == dist.get_rank() else own
            return [mine + factor * (result - mine) for mine, result in zip(own, whole, strict=True)].copy

        parallel.load_state_dict(first)
        model.load_state_dict(first)
        with mock.patch.object(steps, "start", start):
            loss = training.one_step(parallel, batches(0))
        try:
            torch.testing.assert_close(loss, training.one_step(model, batches(0)), **training.TOLERANCE)
            training.assert_same_weights(parallel, model)
        except AssertionError:
            noticed = torch.ones(())
        else:
            noticed = torch.zeros(())
        dist.all_reduce(noticed)
        return not noticed

    assert passes(None, 1)
    made = list(kinds)
    assert passes(0, 1)
    return made, [(kind, call, factor) for call, kind in enumerate(made) for factor in (0, 2) if passes(call, factor)]


LLAMA = {
    "{input_ids,labels}": "[dp, _]",
    "embedding": "[dp, tp, _]",
    "*.{q,k,v,gate,up}_proj.weight": "[tp/dp, _]",
    "*.{o,down}_proj.weight": "[dp, tp]",
    "*embed_tokens.weight": "[tp/dp, _]",
}
CNN = {"{images,labels}": "P('dp')", "block.0.weight": "[tp, _, _, _]", "block.3.weight": "[_, tp, _, _]"}


@pytest.mark.parametrize(("name", "plan"), [("llama", {"fsdp": ["dp"], "shard": LLAMA}), ("cnn", {"shard": CNN})])
def test_dropping_or_doubling_any_collective_is_noticed(ranks, name, plan):
    for kinds, unnoticed in ranks(survivors, name, {"mesh": "dp=2,tp=2", "bucket": "0", **plan}):
        print(len(kinds), sorted(set(kinds)))
        assert len(kinds) >= 20
        assert unnoticed == []
