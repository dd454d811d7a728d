"""Models train under the plans that a search finds as they do unsharded."""

import copy
import json
import math
import warnings
from unittest import mock

import models
import pytest
import torch
import torch.distributed as dist
import training
import transformers

import distattr
from distattr import _command
from distattr._parallel import search

# With a free host and slow arithmetic, cutting a tiny model pays as it does for a large one.
SLOW = {
    "cluster": {"gpu": "H100", "flops": "0.000001TFLOP/s", "memory_rate": "0.001GB/s"},
    "framework": {"kernel_time": 0, "collective_time": 0, "workspace": 0},
}


def trained(name, plan, steps=3):
    """Returns the found plan file, and this rank's share of the parameters, of the first input, and its peak memory."""
    model, batches = models.make(name)
    with mock.patch.object(search, "search_plan", wraps=_command.search_plan) as run:
        parallel = distattr.parallelize(model, batches(0), plan, search=True)
    searches = [call.args for call in run.call_args_list]
    assert len(searches) == (dist.get_rank() == 0)
    training.train_both(parallel, copy.deepcopy(model), batches, steps)
    held = sum(p.numel() for p in parallel.parameters()) / sum(p.numel() for p in model.parameters())
    ranges = parallel.ranges("images" if name == "cnn" else "input_ids") or [[]]
    read = math.prod(sum(stop - start for start, stop in dim) for dim in ranges) / batches(0)[0].numel()
    files = searches and {**searches[0][1], "plan": parallel.plan_file.encode()}
    summary = files and _command.ask(["plan", "model.pt2", "--spec=plan"], files)["summary"]
    return {"text": parallel.plan_file, "held": held, "read": read, "peak": summary and int(summary["peakBytes"])}


@pytest.mark.parametrize("name", ["llama", "gpt2", "cnn"])
def test_loose_and_tight_memory(ranks, name):
    loose = ranks(trained, name, SLOW)
    assert len({own["text"] for own in loose}) == 1
    assert all(min(own["held"], own["read"]) < 1 for own in loose), loose[0]["text"]
    memory = int(0.9 * loose[0]["peak"])
    tight = ranks(trained, name, SLOW | {"memory": f"{memory}B"})
    assert tight[0]["peak"] <= memory
    assert tight[0]["text"].replace(f"memory: {memory}B\n", "") != loose[0]["text"]
    assert all(min(own["held"], own["read"]) < 1 for own in tight), tight[0]["text"]


def from_nothing():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        text = trained("cnn", {}, steps=1)["text"]
    assert "optimizer:" in text and "adamw" in text
    return [(warning.filename, str(warning.message)) for warning in caught if "the search" in str(warning.message)]


def test_an_empty_plan(ranks):
    first, *others = ranks(from_nothing)
    assert any(file == __file__ and "H100" in text for file, text in first) and not any(others)


def test_what_a_plan_states_is_kept(ranks):
    stated = "mesh: a=2,b=2\nmicrobatches: 2\noptimizer: sgd\nshard:\n  '*.down_proj.weight': [b, _]\n"
    text = ranks(trained, "llama", stated + "".join(f"{key}: {json.dumps(value)}\n" for key, value in SLOW.items()))[0]["text"]
    for line in ["mesh: a=2,b=2\n", "microbatches: 2\n", "sgd", '"*.down_proj.weight": [b, _]\n']:
        assert line in text


def in_other_modes():
    """Dropout and autocast change the graph, and so the names of its activations."""
    model, batches = models.make("gpt2", dropout=0.1)
    model = model.float().eval()
    parallel = distattr.parallelize(model, batches(0), SLOW | {"mesh": "x=2,y=2"}, search=True)
    assert not parallel.training
    shapes = [parameter.shape for parameter in parallel.parameters()]
    torch.testing.assert_close(parallel(*batches(0)), model(*batches(0)))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(parallel(*batches(0)), model(*batches(0)), rtol=0.02, atol=0)
    parallel.train()(*batches(0)).backward()
    assert [parameter.grad.shape for parameter in parallel.parameters()] == shapes


def test_other_modes_keep_the_shards(ranks):
    ranks(in_other_modes)


def found_with(entries):
    """Stands in for a search that names what only the training graph has."""

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.noise = torch.nn.Linear(8, 8), torch.nn.Tanh()

        def forward(self, x):
            return (self.noise(self.up(x)) if self.training else self.up(x)).sum()

    torch.manual_seed(0)
    model, x = Model(), torch.randn(8, 8)
    text = json.dumps({"mesh": "x=2,y=2", "shard": {"x": "[x, _]", "up.weight": "[y, _]", **entries}})
    with mock.patch.object(search, "_search", return_value=text):
        parallel = distattr.parallelize(model, x, {}, search=True, local="inputs")
    (start, stop), *_ = parallel.ranges("x")[0]
    assert stop - start == 4 and parallel.up.weight.shape == (4, 8)
    for mode in (True, False):
        torch.testing.assert_close(parallel.train(mode)(x[start:stop]), model.train(mode)(x))


@pytest.mark.parametrize("pattern", ["tanh", "noise:output"])
def test_an_entry_that_another_mode_lacks(ranks, pattern):
    ranks(found_with, {pattern: "[_, x]"})


def faults():
    model, batches = models.make("cnn")
    own = dist.get_rank()
    for plan, searches, kind, text in [
        ({"memory": "1KiB"}, True, distattr.LayoutError, "no plan that fits. The nearest, on the mesh"),
        ({"shard": {"nothing": "[_]"}, "mesh": "x=4"}, True, distattr.InvalidArgument, "matches no tensor"),
        ({"mesh": "x=2"}, True, distattr.LayoutError, "the process group has 4"),
        ({"mseh": "x=4"} if own == 2 else {}, True, distattr.InvalidArgument, "rank 2: .*mseh"),
        ({"memory": f"{1 + own}GiB"}, True, distattr.InvalidArgument, "they differ in memory"),
        ({"mesh": "x=4"}, own == 1, distattr.InvalidArgument, "differ in whether they search"),
    ]:
        with pytest.raises(kind, match=text):
            distattr.parallelize(model, batches(0), plan, search=searches)


def test_faults_raise_on_every_rank(ranks):
    ranks(faults)


# Under this job the search is short of memory, and an activation with no module's name is worth stating.
CONFIG = {"model_type": "llama", "dtype": "float32", "vocab_size": 256, "hidden_size": 256, "intermediate_size": 768}
CONFIG |= {"num_hidden_layers": 2, "num_attention_heads": 4}
JOB = b"{cluster: H100, memory: 11MiB, dims: {seq: 64}, global_batch: 8, optimizer: adamw}"


def from_the_config(plan):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**CONFIG))
    tokens = torch.randint(256, (8, 64))
    batch = {"input_ids": tokens, "labels": tokens}
    with pytest.raises(distattr.InvalidArgument, match=r"set model\.config\.use_cache = False"):
        distattr.parallelize(model, batch, plan)
    model.config.use_cache = False
    torch.testing.assert_close(distattr.parallelize(model, batch, plan)(**batch).loss, model(**batch).loss)


def test_a_plan_that_is_found_from_a_config_suits_its_model(ranks):
    files = {"config.json": json.dumps(CONFIG).encode(), "job": JOB}
    plan, _ = _command.search_plan(["config.json", "--spec=job", "--devices=4"], files)
    ranks(from_the_config, plan)
