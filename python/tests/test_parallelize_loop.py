"""What a real training loop needs of a parallel module. Each function that is no test runs on every rank."""

import copy
import gc
import weakref
from unittest import mock

import models
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import training
from torch import nn
from torch.distributed.pipelining import Schedule1F1B
from training import TOLERANCE

import distattr
from distattr._parallel import steps

MLP = {"mesh": "dp=2,tp=2", "shard": {"x": "[dp, _]", "up.weight": "[tp, _]", "down.weight": "[_, tp]"}}
PIPELINE = {"mesh": "pp=2,dp=2", "pipeline": {"axis": "pp", "microbatches": 2}, "shard": {"x": "[dp, _]"}}
LLAMA = {
    "mesh": "dp=2,tp=2",
    "fsdp": ["dp"],
    "shard": {"{input_ids,labels}": "[dp, _]", "*.{q,k,v,gate,up}_proj.weight": "[tp/dp, _]", "*.{o,down}_proj.weight": "[dp, tp]"},
}


class Mlp(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down, self.dropout = nn.Linear(6, 10).double(), nn.Linear(10, 4).double(), nn.Dropout(dropout)

    def forward(self, x):
        return self.down(self.dropout(self.up(x).tanh()))


def rows(seed=0, count=8, width=6):
    return torch.randn(count, width, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def step_both(parallel, model, loss_of):
    for module in parallel, model:
        loss_of(module).backward()
        torch.optim.SGD(module.parameters(), lr=0.3).step()
        module.zero_grad()
    training.assert_same_weights(parallel, model)


class Nested(Mlp):
    def forward(self, x, Mask, extras, *, gain=1.0, bias=None):
        y = super().forward(x + extras["shift"][0]) * Mask * gain
        return {"y": y, "both": (y.sum(), [y.argmax(1), None, 3]), "x": x}


def keywords_and_nests():
    model, x, mask = Nested(), rows(), rows(1, width=4)
    plan = {**MLP, "shard": {**MLP["shard"], "Mask": "[_, tp]"}}
    # One tensor is given for two inputs, which export would take to be one.
    parallel = distattr.parallelize(model, {"gain": 2.0, "x": x, "Mask": mask, "extras": {"shift": [x]}}, plan)
    assert parallel.ranges("Mask")[1] == ((dist.get_rank() % 2 * 2, dist.get_rank() % 2 * 2 + 2),)
    extras = {"shift": [rows(2)]}
    torch.testing.assert_close(parallel(x, gain=2.0, extras=extras, Mask=mask)["y"], model(x, mask, extras, gain=2.0)["y"])
    got, wanted = (module(x, mask, extras, gain=2.0) for module in (parallel, model))
    assert got["both"][1][1:] == [None, 3]
    torch.testing.assert_close([got["both"][0], got["both"][1][0], got["x"]], [wanted["both"][0], wanted["both"][1][0], x])
    step_both(parallel, model, lambda module: module(x, mask, extras, gain=2.0)["y"].square().sum())


def test_keyword_inputs_and_nested_outputs(ranks):
    ranks(keywords_and_nests)


def transformers_own_loss(plan):
    model = models.make("llama", layers=1)[0].lm
    ids, labels = models.tokens(0)
    parallel = distattr.parallelize(model, {"input_ids": ids, "labels": labels}, plan)
    assert list(dict(parallel.named_parameters())) == [name for name, _ in model.named_parameters() if parallel.ranges(name)]
    got, wanted = (module(input_ids=ids, labels=labels) for module in (parallel, model))
    assert type(got) is type(wanted)
    torch.testing.assert_close(dict(got), dict(wanted), **TOLERANCE)
    step_both(parallel, model, lambda module: 3 * module(input_ids=ids, labels=labels).loss)
    if "pipeline" in plan:
        with pytest.raises(distattr.InvalidArgument, match="return the whole loss first"):
            parallel(input_ids=ids, labels=labels).logits.sum().backward()


@pytest.mark.parametrize("plan", [LLAMA, {**PIPELINE, "shard": {"input_ids": "[dp, _]"}}])
def test_a_model_of_transformers_as_it_is(ranks, plan):
    ranks(transformers_own_loss, plan)


def loss_outside(plan):
    model = Mlp()
    parallel = distattr.parallelize(model, rows(), plan)
    for seed in range(3):
        step_both(parallel, model, lambda module, seed=seed: module(rows(seed)).logsumexp(0).sum())
    with torch.inference_mode():
        torch.testing.assert_close(parallel(rows(9)), model(rows(9)))


@pytest.mark.parametrize("plan", [MLP, PIPELINE])
def test_a_loss_outside_the_model(ranks, plan):
    ranks(loss_outside, plan)


class Summed(Mlp):
    def forward(self, x, labels):
        scores = super().forward(x)
        return F.cross_entropy(scores, labels) * 2, (scores.argmax(1) == labels).sum(), scores.detach().square().mean()


def on_a_schedule():
    model, labels = Summed(), torch.tensor([1, 2, -100, -100, 0, -100, 3, 3])  # the second microbatch has no labels
    plan = {**PIPELINE, "pipeline": {"axis": "pp", "microbatches": 4}, "process_ids": [3, 0, 1, 2]}
    parallel = distattr.parallelize(model, (rows(), labels), plan)
    with mock.patch.object(Schedule1F1B, "step", autospec=True, side_effect=Schedule1F1B.step) as schedule:
        torch.testing.assert_close(parallel(rows(), labels), model(rows(), labels))
        step_both(parallel, model, lambda module: module(rows(), labels)[0])
        with torch.no_grad():
            torch.testing.assert_close(parallel(rows(), labels), model(rows(), labels))
    assert schedule.call_count == 2


def test_a_pipeline_weighs_each_microbatch_by_its_labels(ranks):
    ranks(on_a_schedule)


def modes(plan):
    model, batches = models.make("cnn")
    parallel = distattr.parallelize(model, batches(0), plan)
    for step, mode in enumerate([True, False, True]):
        for module in parallel, model:
            module.train(mode)
            module.get_submodule("block.4").train(step == 0)
        step_both(parallel, model, lambda module, step=step: module(*batches(step)))
    assert model.stem[1].num_batches_tracked == 2


@pytest.mark.parametrize(
    "plan",
    [
        {"mesh": "dp=2,tp=2", "shard": {"images": "P('dp')", "block.0.weight": "[tp, _, _, _]", "block.1.running_var": "[_]"}},
        {"mesh": "pp=2,dp=2", "pipeline": "pp", "shard": {"images": "P('dp')", "*running_mean": "[dp]"}},
    ],
)
def test_eval_and_buffers_that_are_written(ranks, plan):
    ranks(modes, plan)


class Dropped(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, self.training), F.dropout(x, 0.5, self.training), x + torch.randn_like(x)


def dropout():
    ones = torch.ones(4, 500)
    parallel = distattr.parallelize(Dropped(), ones, {"mesh": "dp=2,tp=2", "shard": {"x": "[dp, _]"}}, local="outputs")
    runs = []
    for seed in 1, 1, 2:
        torch.manual_seed(seed + 10 * dist.get_rank())
        runs += [torch.stack(parallel(ones)).tolist()]
    return runs, torch.stack(parallel(ones)).tolist(), torch.equal(parallel.eval()(ones)[0], ones[:2])


def test_dropout_agrees_between_replicas_and_differs_between_shards(ranks):
    first, replica, other, _ = results = ranks(dropout)
    (once, again, reseeded), later, _ = first
    assert first == replica
    assert once == again
    for draw in range(3):
        assert all(once[draw] != each[draw] for each in (other[0][0], reseeded, later))
    assert once[0] != once[1]
    assert 0.9 < torch.tensor(once[0]).mean() < 1.1
    assert all(unchanged for _, _, unchanged in results)


def accumulation_and_clipping(plan, norm_type):
    model, batches = models.make("llama", layers=1)
    parallel = distattr.parallelize(model, batches(0), plan)
    for module in parallel, model:
        for name, parameter in module.named_parameters():
            parameter.requires_grad_("up_proj" not in name)
        for step in range(3):
            (module(*batches(step)) / 3).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01, norm_type)
    assert norm > 0.02
    torch.testing.assert_close(parallel.clip_grad_norm_(0.01, norm_type), norm, **TOLERANCE)
    for module in parallel, model:
        torch.optim.SGD(module.parameters(), lr=5).step()
    training.assert_same_weights(parallel, model)


@pytest.mark.parametrize(
    ("plan", "norm_type"),
    [
        ({**LLAMA, "shard": {"*embed_tokens.weight": "[30@tp + 20@_, _]", **LLAMA["shard"]}}, 2),
        ({**PIPELINE, "shard": {"input_ids": "[dp, _]"}, "optimizer": {"kind": "adam", "shard": ["dp"]}}, float("inf")),
    ],
)
def test_accumulation_frozen_weights_and_clipping(ranks, plan, norm_type):
    ranks(accumulation_and_clipping, plan, norm_type)


def autocast(plan):
    model, batches = models.make("llama", layers=1)
    parallel = distattr.parallelize(model.float(), batches(0), plan)
    exact = model(*batches(0))
    with torch.autocast("cpu", torch.bfloat16):
        got, wanted = parallel(*batches(0)), model(*batches(0))
    assert 1e-5 < abs(got - exact) < 0.05 and abs(got - wanted) < 0.05
    for module, loss in (parallel, got), (model, wanted):
        loss.backward()
        torch.optim.SGD(module.parameters(), lr=0.3).step()
    training.assert_same_weights(parallel, model, rtol=0, atol=0.01)
    torch.testing.assert_close(parallel(*batches(1)), model(*batches(1)), rtol=0, atol=0.02)


@pytest.mark.parametrize("plan", [LLAMA, {**PIPELINE, "shard": {"input_ids": "[dp, _]"}}])
def test_autocast(ranks, plan):
    ranks(autocast, plan)


def compiled(name, plan, backend):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    model, batches = models.make(name, layers=1) if name == "llama" else (Summed(), lambda step: (rows(step), torch.arange(8) % 4))
    parallel, counter = distattr.parallelize(model, batches(0), plan), CompileCounterWithBackend(backend)
    fast, graphs = torch.compile(parallel, backend=counter), []
    for step in range(3):
        for module in fast, model:
            loss = module(*batches(step))
            (loss if name == "llama" else loss[0]).backward()
            torch.optim.SGD(module.parameters(), lr=0.3).step()
            module.zero_grad()
        graphs.append(counter.frame_count)
    training.assert_same_weights(parallel, model)
    assert graphs[0] == graphs[2] > 0
    assert not any("c10d" in str(node.target) for graph in counter.graphs for node in graph.graph.nodes)


@pytest.mark.parametrize(("name", "plan", "backend"), [("llama", LLAMA, "aot_eager"), ("mlp", PIPELINE, "aot_eager")])
def test_torch_compile(ranks, name, plan, backend):
    ranks(compiled, name, plan, backend)


def local_tensors():
    model, rank = Mlp(), dist.get_rank()
    parallel = distattr.parallelize(model, rows(), MLP, local=True)
    ((start, stop),), _ = parallel.ranges("x")
    assert (start, stop) == (rank // 2 * 4, rank // 2 * 4 + 4)
    own, whole = rows()[start:stop].requires_grad_(), rows().requires_grad_()
    torch.testing.assert_close(parallel(own), model(whole)[start:stop])
    step_both(parallel, model, lambda module: module(own if module is parallel else whole).square().sum())
    torch.testing.assert_close(own.grad, whole.grad[start:stop])


def test_local_inputs_and_outputs(ranks):
    ranks(local_tensors)


def between_modules():
    torch.manual_seed(0)
    before, model = nn.Linear(6, 6).double(), Mlp()
    parallel = distattr.parallelize(model, rows(), MLP)
    got, wanted = (torch.autograd.grad(module(before(rows())).square().sum(), before.weight) for module in (parallel, model))
    torch.testing.assert_close(got, wanted)


def test_an_input_that_needs_a_gradient(ranks):
    ranks(between_modules)


@torch.library.custom_op("distattr_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, g: 3 * ctx.saved_tensors[0] ** 2 * g, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


class Dynamic(Mlp):
    def forward(self, x):
        h = self.up(x)
        h = torch.cond(x.sum() > 0, lambda h: self.down(h.tanh()), lambda h: self.down(h.sin() * 2), (h,))
        with torch.autocast("cpu", enabled=False):
            h = h.softmax(0) + cube(h)
        return h[h > 0.1].square().sum() + h.mean()


def data_decides():
    model = Dynamic()
    parallel = distattr.parallelize(model, rows(), MLP)
    for x in rows().abs(), -rows().abs():
        step_both(parallel, model, lambda module, x=x: module(x))


def test_branches_shapes_that_depend_on_data_and_ops_with_no_rule(ranks):
    ranks(data_decides)


def freed_weights():
    model, batches = models.make("llama", layers=1, tied=False)
    parallel = distattr.parallelize(
        model, batches(0), {"mesh": "dp=4", "fsdp": ["dp"], "shard": {"{input_ids,labels,*.weight}": "P('dp')"}}
    )
    first = weakref.ref(model.lm.lm_head.weight)
    del model
    gc.collect()
    assert first() is None
    gathered, real = [], steps.start

    def start(group, tensors):
        results = real(group, tensors)()
        if group[0].kind == "all_gather":
            gathered.extend(weakref.ref(result.untyped_storage()) for result in results)
        return results.copy

    def alive():
        return sum(storage().nbytes() for storage in gathered if storage() is not None)

    with mock.patch.object(steps, "start", start):
        loss = parallel(*batches(0))
        assert (len(gathered), alive()) == (12, 0)
        loss.backward()
        assert (len(gathered), alive()) == (23, 0)  # an embedding's backward pass does not read its weight


def test_fsdp_frees_what_it_gathers(ranks):
    ranks(freed_weights)


def overlap():
    model, batches = models.make("llama")
    plan = {"mesh": "dp=4", "bucket": "40KiB", "shard": {"{input_ids,labels}": "[dp, _]"}}
    parallel, events, real = distattr.parallelize(model, batches(0), plan), [], steps.start

    def start(group, tensors):
        events.append(f"start {len(group)}")
        pending = real(group, tensors)
        return lambda: events.append("wait") or pending()

    class Products(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.mm.default and events[-1:] != ["compute"]:
                events.append("compute")
            return func(*args, **(kwargs or {}))

    loss = parallel(*batches(0))
    with mock.patch.object(steps, "start", start), Products():
        loss.backward()
    return events


def test_buckets_are_reduced_while_the_backward_pass_goes_on(ranks):
    events = ranks(overlap)[0]
    sizes = [int(event.split()[1]) for event in events if event.startswith("start")]
    assert sum(sizes) == 20 and 2 < len(sizes) < 8
    assert events[:4] == ["compute", f"start {sizes[0]}", "compute", f"start {sizes[1]}"]
    assert events[-len(sizes) :] == ["wait"] * len(sizes)


def with_the_kernels_of_a_gpu():
    with mock.patch.object(steps, "has_own_kernels", return_value=True), mock.patch.object(dist, "all_to_all_single", None):
        plan = {**LLAMA, "shard": {"embedding": "[dp, tp, _]", **LLAMA["shard"]}, "optimizer": {"kind": "sgd", "shard": ["dp"]}}
        return training.check_plan("llama", plan, {"layers": 1})


def test_the_calls_that_a_gpu_makes_for_even_shards(ranks):
    for received, planned in ranks(with_the_kernels_of_a_gpu):
        assert received == planned


def different_seeds():
    model = Mlp()
    own = copy.deepcopy(model)
    nn.init.constant_(own.down.bias, dist.get_rank())
    nn.init.constant_(model.down.bias, 0)
    training.assert_same_weights(distattr.parallelize(own, rows(), MLP), model)
    assert own.up.weight.shape == (10, 6) and own.down.bias[0] == dist.get_rank()


def test_all_ranks_start_from_the_first_ones_weights(ranks):
    ranks(different_seeds)
