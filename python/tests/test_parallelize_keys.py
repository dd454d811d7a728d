"""The plan file's keys for training: each gives the unsharded model's numbers, the bytes that it states, and what it is for."""

import copy
import weakref
from unittest import mock

import models
import pytest
import torch
import torch.nn.functional as F
import training
from torch import nn
from torch.distributed._tools.mem_tracker import MemTracker

import distattr
from distattr._parallel import pipeline, regather, schedule, steps

DATA = {"{input_ids,labels}": "[dp, _]"}
TENSOR = {"*.{q,k,v,gate,up}_proj.weight": "[tp, _]", "*.{o,down}_proj.weight": "[_, tp]"}
LAYERS = "lm.model.layers.*"
SEQUENCE = {f"{LAYERS}:{end}": "[dp, tp, _]" for end in ("input", "output")}
BOTH = {"*.{q,k,v,gate,up}_proj.weight": "[tp/dp, _]", "*.{o,down}_proj.weight": "[dp, tp]", "*norm.weight": "[dp]"}
STAGE_2 = {"kind": "sgd", "shard": "dp", "stage": 2}


def staged(mesh, microbatches, **settings):
    return {"mesh": mesh, "microbatches": microbatches, "pipeline": {"axis": "pp", **settings}, "shard": DATA if "dp" in mesh else {}}


PLANS = {
    "a module's input and output": ("llama", {"mesh": "dp=2,tp=2", "shard": {**DATA, **SEQUENCE, **TENSOR}}),
    "recompute, fsdp and sequence": (
        "llama",
        {"mesh": "dp=2,tp=2", "fsdp": "dp", "recompute": LAYERS, "shard": {**DATA, **SEQUENCE, **BOTH}},
    ),
    "recompute with running statistics": (
        "cnn",
        {"mesh": "dp=4", "recompute": ["stem.{1,2}", "block"], "shard": {"{images,labels}": "P('dp')"}},
    ),
    "frozen": ("llama", {"mesh": "dp=4", "frozen": ["*lm_head.weight", "*layers.0.*"], "shard": DATA}),
    "microbatches": ("llama", {"mesh": "dp=2,tp=2", "microbatches": 4, "shard": {**DATA, **TENSOR}}),
    "a global batch": ("llama", {"mesh": "dp=4", "global_batch": 8, "dims": {"batch": 4}, "shard": DATA}),
    "stage 2, by what a weight leaves of an axis": (
        "llama",
        {"mesh": "dp=4", "microbatches": 2, "optimizer": STAGE_2, "shard": {**DATA, "*up_proj.weight": "[dp:2, _]"}},
    ),
    "chunks, recompute and stage 2": ("llama", {**staged("pp=2,dp=2", 4, chunks=2), "recompute": LAYERS, "optimizer": STAGE_2}),
    "chunks on four stages": ("gpt2", {**staged("pp=4", 2, chunks=2), "process_ids": [2, 0, 3, 1]}),
    "gpipe": ("llama", {**staged("pp=2,dp=2", 2, chunks=3, schedule="gpipe"), "fsdp": "dp", "shard": {**DATA, "*.weight": "P('dp')"}}),
}


def trained_alike(name, plan):
    model, batches = models.make(name)
    parallel = distattr.parallelize(model, batches(0), plan)
    if "frozen" in plan:
        for part in model.lm.lm_head, model.lm.model.layers[0]:
            part.requires_grad_(False)
        assert [p.requires_grad for p in parallel.parameters()] == [p.requires_grad for p in model.parameters()]
    return training.besides_agreeing(parallel, training.train_both(parallel, model, batches, steps=3))


@pytest.mark.parametrize("kind", PLANS)
def test_losses_and_bytes(ranks, kind):
    for received, planned in ranks(trained_alike, *PLANS[kind]):
        assert received == planned


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.up, self.gate, self.down, self.dropout = nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(12, 8), nn.Dropout(dropout)

    def forward(self, x):
        return x + self.down(self.dropout(self.up(x).tanh()) * self.gate(x))


class Stack(nn.Module):
    """Its first block's result is also read by the last op, across any chunks between them."""

    def __init__(self, dropout=0.0, blocks=4):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(blocks))
        self.double()

    def forward(self, x):
        x = first = self.blocks[0](x)
        for block in self.blocks[1:]:
            x = block(x)
        return F.mse_loss(x * first, torch.ones_like(x))


def rows(step=0, count=20):
    return (torch.randn(count, 4, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(step)) / 2,)


COLUMNS = {"*.{up,gate}.weight": "[tp, _]", "*.down.weight": "[_, tp]"}
STACK = {"mesh": "dp=2,tp=2", "shard": {"x": "[dp, _, _]", **COLUMNS}}


def in_the_stated_order(microbatches, settings):
    plan = {"mesh": "pp=2,dp=2", "microbatches": microbatches, "pipeline": {"axis": "pp", **settings}, "shard": {"x": "[dp, _, _]"}}
    model, made = Stack(), []
    parallel = distattr.parallelize(model, rows(), plan)

    def noting(name):
        real = getattr(pipeline._Batch, name)
        return lambda batch, *step: (made.append((*step, name == "backward")), real(batch, *step))

    with mock.patch.multiple(pipeline._Batch, forward=noting("forward"), backward=noting("backward")):
        training.train_both(parallel, model, rows, steps=1)
    assert made == list(schedule.passes(training.program_of(parallel)))


@pytest.mark.parametrize("microbatches, settings", [(5, {"chunks": 2}), (1, {"chunks": 2}), (5, {}), (2, {"schedule": "gpipe"})])
def test_pytorchs_schedule_is_the_one_that_the_plan_states(ranks, microbatches, settings):
    ranks(in_the_stated_order, microbatches, settings)


def gathered_inputs_are_freed():
    shard = {"x": "[dp, tp, _]", "blocks.*:output": "[dp, tp, _]", "*.{up,gate}:output": "[dp, _, tp]"}
    model = Stack()
    parallel = distattr.parallelize(model, rows(), {**STACK, "shard": {**shard, **COLUMNS}})
    received, planned = training.besides_agreeing(parallel, training.train_both(parallel, model, rows, steps=3))
    assert received == planned
    gathered, real = [], regather.Gathered.__init__

    def noting(self, move, shard, result):
        gathered.append(weakref.ref(result.untyped_storage()))
        real(self, move, shard, result)

    with mock.patch.object(regather.Gathered, "__init__", noting):
        loss = parallel(*rows())
    assert [reference() for reference in gathered] == [None] * 4
    loss.backward()


def test_a_gathered_input_is_freed_between_the_passes(ranks):
    ranks(gathered_inputs_are_freed)


def recomputed_with_dropout():
    modules = [distattr.parallelize(Stack(0.5), rows(), plan) for plan in (STACK, {**STACK, "recompute": "blocks.*"})]
    results = []
    for module in modules:
        torch.manual_seed(1)
        loss = module(*rows())
        loss.backward(retain_graph=True)
        loss.backward()
        results.append([loss.detach(), *(parameter.grad for parameter in module.parameters())])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_dropout_draws_the_same_numbers_when_it_is_recomputed(ranks):
    ranks(recomputed_with_dropout)


def peaks(model, batch, plans):
    """Returns the most memory that a step of each plan takes, besides the weights."""
    found = []
    for plan in plans:
        parallel, tracker = distattr.parallelize(model, batch, plan), MemTracker()
        with tracker:
            parallel(*batch).backward()
        found.append(tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"])
    return found


def test_recompute_and_microbatches_save_activations(ranks):
    plans = [STACK, {**STACK, "recompute": "blocks.*"}, {**STACK, "microbatches": 4}]
    for plain, recomputed, accumulated in ranks(peaks, Stack(blocks=8), rows(count=800), plans):
        assert recomputed < 0.6 * plain
        assert accumulated < 0.4 * plain


def test_stage_2_keeps_only_a_part_of_the_gradients(ranks):
    model = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(16)), Mean())
    plan = {"mesh": "dp=4", "microbatches": 2, "bucket": "0", "shard": {"input": "[dp, _]"}}
    plans = [{**plan, "optimizer": {**STAGE_2, "stage": stage}} for stage in (1, 2)]
    for first, second in ranks(peaks, model, (torch.ones(8, 128),), plans):
        assert first - second > 0.5 * 16 * 128 * 128 * 4


class Mean(nn.Module):
    def forward(self, x):
        return x.mean()


def mixed(plan):
    """Compares with a copy in bfloat16 whose gradients go to the weights in float32, as FSDP's mixed precision does."""
    model = Stack(blocks=2).float()
    parallel = distattr.parallelize(model, rows()[0].float(), {**plan, "precision": {"compute": "bfloat16", "reduce": "float32"}})
    optimizer, dtypes, real = torch.optim.SGD(parallel.parameters(), lr=0.1), set(), steps.start

    def noting(made, tensors):
        dtypes.update((step.kind, tensor.dtype) for step, tensor in zip(made, tensors, strict=True) if tensor.ndim)
        return real(made, tensors)

    for step in range(3):
        narrow = copy.deepcopy(model).bfloat16()
        wanted = narrow(rows(step)[0].bfloat16())
        wanted.backward()
        with training.traffic() as received, mock.patch.object(steps, "start", noting):
            loss = parallel(rows(step)[0].float())
            loss.backward()
        torch.testing.assert_close(loss, wanted, rtol=2e-2, atol=0)
        for whole, used in zip(model.parameters(), narrow.parameters(), strict=True):
            whole.data -= 0.1 * used.grad.float()
        optimizer.step()
        optimizer.zero_grad()
    # The three steps move a weight by up to 0.03.
    training.assert_same_weights(parallel, model, rtol=0, atol=1e-3)
    assert dtypes == {("all_gather", torch.bfloat16), ("reduce_scatter", torch.float32)}
    return training.besides_agreeing(parallel, received)


@pytest.mark.parametrize(
    "plan",
    [
        {"mesh": "dp=4", "fsdp": "dp", "shard": {"{x,*.weight,*.bias}": "P('dp')"}},
        {"mesh": "dp=4", "microbatches": 5, "optimizer": {"kind": "sgd", "shard": "dp"}, "shard": {"x": "P('dp')"}},
    ],
)
def test_precision(ranks, plan):
    for received, planned in ranks(mixed, plan):
        assert received == planned


def mixed_with_batch_norm():
    model, batches = models.make("cnn")
    images, labels = batches(0)
    parallel = distattr.parallelize(model.float(), (images.float(), labels), {"mesh": "dp=4", "precision": "bfloat16"})
    losses = [training.one_step(module, (images.float(), labels)).float() for module in (parallel, model)]
    torch.testing.assert_close(*losses, rtol=2e-2, atol=0)
    torch.testing.assert_close(dict(parallel.named_buffers()), dict(model.named_buffers()), rtol=2e-2, atol=2e-3)


def test_precision_leaves_running_statistics_as_they_are(ranks):
    ranks(mixed_with_batch_norm)


def thawed():
    model, plan = Stack(blocks=2), {"mesh": "pp=2,dp=2", "pipeline": "pp", "frozen": "blocks.1.down.bias", "shard": {"x": "[dp, _, _]"}}
    model.blocks[0].requires_grad_(False)
    parallel = distattr.parallelize(model, rows(), plan)
    model.blocks[1].down.bias.requires_grad_(False)
    before = training.train_both(parallel, model, rows, steps=1)
    for module in parallel, model:
        module.get_submodule("blocks.0").requires_grad_()
    training.train_both(parallel, model, rows, steps=1)
    after = training.train_both(parallel, model, rows, steps=1)
    parallel.requires_grad_()
    with pytest.raises(distattr.InvalidArgument, match="'blocks.1.down.bias' was frozen.*under frozen"):
        parallel(*rows())
    return sum(before), sum(after)


def test_a_frozen_weight_moves_nothing_until_it_is_thawed(ranks):
    before, after = ranks(thawed)[0]
    assert after - before >= 8 * sum(parameter.numel() for parameter in Block(0).parameters())


class Counting(nn.Module):
    """Writes into a buffer that a later module reads."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.block = Scaled()

    def forward(self, x):
        self.calls += 1
        return self.block(x, self.calls)


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x, calls):
        return (super().forward(x) + calls).sin().sum()


def two_calls_before_their_backward_pass():
    torch.manual_seed(0)
    model, x = Counting().double(), torch.randn(8, 4, dtype=torch.float64)
    parallel = distattr.parallelize(model, x, {"mesh": "dp=4", "shard": {"x": "[dp, _]"}, "recompute": ["block"]})
    for module in parallel, model:
        (module(x) + module(x)).backward()
        torch.optim.SGD(module.parameters(), lr=0.1).step()
    training.assert_same_weights(parallel, model)


def test_a_recomputed_module_reads_a_buffer_as_it_was(ranks):
    ranks(two_calls_before_their_backward_pass)
