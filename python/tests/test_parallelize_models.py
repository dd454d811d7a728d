"""Models that do what an export, a rule or a microbatch could get wrong. Each gives the unsharded numbers, or says why not."""

import copy
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
import training
from test_parallelize_loop import MLP, PIPELINE, Mlp, rows, step_both
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils.checkpoint import checkpoint

import distattr

FSDP = {"mesh": "dp=4", "fsdp": ["dp"], "shard": {"{x,*.weight}": "[dp, _]"}}
STAGES = {**PIPELINE, "pipeline": {"axis": "pp", "microbatches": 4}}


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


reverse = Reverse.apply


def experts(m, x):
    h = m.up(x)
    (chosen,) = torch.where(x[:, 0] > 0)
    others = torch.nonzero(x[:, 0] <= 0)[:, 0]
    out = torch.zeros(8, 4, dtype=x.dtype).index_add_(0, chosen, m.down(h[chosen])).index_add_(0, others, h[others][:, :4])
    return (out * m.down(h.tanh())).mean()


def clamped(m, x):
    with torch.no_grad():
        m.down.weight.clamp_(-0.2, 0.2)
    return m.scores(x).square().mean()


def clipped(m, x):
    h = m.up(x)
    with torch.no_grad():
        h.clamp_(-0.2, 0.2)
    return m.down(h).square().mean()


def averaged(m, x):
    m.total.data.mul_(0.5).add_(x.mean(0))
    m.count += 1
    return (m.scores(x + m.total) * m.count + m.down.bias.data).square().mean()


def assigned(m, x):
    m.total.data = x.mean(0)
    return m.scores(x).sum()


def hooked(m, x):
    y = m.scores(x)
    y.register_hook(torch.neg)
    return y.sum()


def written_through(view):
    def forward(m, x):
        h = m.up(x)
        view(h).mul_(2)
        return m.down(h).square().mean()

    return forward


def cast_idly(m, x):
    h = m.up(x)
    with torch.no_grad():
        h = h.contiguous().to(h.dtype)
    return m.down(h).square().mean()


def stopped_in_autocast(m, x):
    with torch.autocast("cpu", enabled=False):
        y = m.scores(x)
        with torch.no_grad():
            size = y.abs()
        return (y / size).sum()


def added_together(m, x):
    h = x * 1
    torch._foreach_add_([h], [m.up(x)[:, : x.shape[1]]])
    return (h * h).mean() + m.scores(x).mean()


def scaled_together(m, x):
    h, y = m.up(x), x * 1
    torch._foreach_mul_([h, y], 2.0)
    return m.down(h).mean() * y.mean()


def decayed_together(m, x):
    y = m.scores(x + m.total)
    torch._foreach_mul_([m.total], 0.5)
    return (y + m.total[:4]).square().mean()


def normed(m, x):
    h = F.instance_norm(m.up(x)[:, :6, None] * x[:, None], m.total, m.spread)
    return (h[:, :4, 0] * m.scores(x + m.total)).square().mean()


VIEWS = {
    "narrow": lambda h: h.narrow(1, 0, 4),
    "T": lambda h: h.T[0],
    "diagonal": lambda h: h.diagonal(),
    "view_as": lambda h: h.view_as(h),
    "dropout": lambda h: F.dropout(h, 0.0),
    "einsum": lambda h: torch.einsum("ij->ji", h)[1:3],
    "broadcast": lambda h: torch.broadcast_tensors(h[0] * 1, h)[1][:, 1:3],
    "contiguous": lambda h: h[:4].t().contiguous(),
}

FORWARDS = {
    **{name: written_through(view) for name, view in VIEWS.items()},
    "cast idly": cast_idly,
    "stopped in autocast": stopped_in_autocast,
    "scaled together": scaled_together,
    "decayed together": decayed_together,
    "added together": added_together,
    "normed": normed,
    "masked": lambda m, x: (m.up(x)[x[:, 0] > 0].sum(0) * m.up(x)).square().mean(),
    "experts": experts,
    "clamped": clamped,
    "clipped": clipped,
    "averaged": averaged,
    "assigned": assigned,
    "hooked": hooked,
    "reversed": lambda m, x: reverse(m.scores(x)).sum(),
    "reentrant": lambda m, x: checkpoint(m.down, m.up(x), use_reentrant=True).sum(),
    "attribute": lambda m, x: m.scores(x).sum() * m.plain.add_(1).sum(),
    "by the batch": lambda m, x: m.scores(x).square().sum() / x.shape[0],
    "batchmean": lambda m, x: F.kl_div(m.scores(x).log_softmax(1), x[:, :4].softmax(1), reduction="batchmean"),
    "mean then sum": lambda m, x: 3 * m.scores(x).square().mean(0).sum() + 1,
    "sum then mean": lambda m, x: m.scores(x).square().sum(0).mean(),
    "mean with decay": lambda m, x: m.scores(x).square().mean() + 0.1 * m.down.weight.square().sum(),
    "sum with decay": lambda m, x: m.scores(x).square().sum() + m.down.weight.square().sum(),
    "root": lambda m, x: m.scores(x).square().mean().sqrt(),
    "contrast": lambda m, x: (m.scores(x) @ x[:, :4].T).logsumexp(1).mean(),
    "centred": lambda m, x: m.scores(x - x.mean(0)).square().mean(),
}


class Model(Mlp):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.plain = kind, torch.zeros(2)
        self.register_buffer("total", torch.zeros(6, dtype=torch.float64))
        self.register_buffer("spread", torch.ones(6, dtype=torch.float64))
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))

    def scores(self, x):
        return super().forward(x)

    def forward(self, x):
        return FORWARDS[self.kind](self, x)


def trains(kind, plan):
    model = Model(kind)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the output|.*microbatch|torch.export drops")
        parallel = distattr.parallelize(model, rows(), plan)
    training.train_both(parallel, model, lambda step: (rows(step),), steps=3)


@pytest.mark.parametrize("plan", [MLP, FSDP], ids=["tensor", "fsdp"])
@pytest.mark.parametrize("kind", ["experts", "masked", "clamped", "clipped", "averaged", "cast idly"])
def test_shapes_from_data_and_writes_into_weights(ranks, kind, plan):
    ranks(trains, kind, plan)


@pytest.mark.parametrize("kind", VIEWS)
def test_a_write_through_a_view_reaches_its_tensor(ranks, kind):
    ranks(trains, kind, FSDP)


def test_an_instance_norm_updates_statistics_that_are_cut(ranks):
    ranks(trains, "normed", {"mesh": "dp=4", "shard": {"x": "[dp, _]", "total": "[dp]"}})


def test_a_pipeline_keeps_activations_on_the_stage_that_writes_into_them(ranks):
    ranks(trains, "scaled together", {**PIPELINE, "pipeline": {"axis": "pp", "microbatches": 1}})


class Twice(Mlp):
    def forward(self, x):
        return self.down(self.up(x)) * (x @ self.up.weight.T)[:, :4].tanh(), self.up.weight


def returns_a_weight():
    model = Twice()
    parallel = distattr.parallelize(model, rows(), {**PIPELINE, "pipeline": {**PIPELINE["pipeline"], "microbatches": 1}})
    step_both(parallel, model, lambda module: sum(result.square().sum() for result in module(rows())))


def test_a_result_that_two_stages_hold_counts_once(ranks):
    ranks(returns_a_weight)


@pytest.mark.parametrize("kind", ["by the batch", "batchmean", "mean then sum", "sum then mean", "mean with decay"])
def test_microbatches_give_the_whole_batchs_loss(ranks, kind):
    ranks(trains, kind, STAGES)


def complaint(kind, plan):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            distattr.parallelize(Model(kind), rows(), plan)
        except distattr.Error as error:
            return f"error: {error}"
    return "warning: " + " ".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("kind", "plan", "level", "text"),
    [
        ("assigned", MLP, "error", "assigns to a tensor's .data"),
        ("reentrant", MLP, "error", "reentrant activation checkpointing"),
        ("attribute", MLP, "error", "writes into its attribute 'plain'"),
        ("clamped", {**MLP, "optimizer": {"kind": "sgd", "shard": ["dp"]}}, "error", "writes into 'down.weight'"),
        ("sum with decay", STAGES, "error", "adds a sum over the batch to something else"),
        ("stopped in autocast", MLP, "error", "torch.no_grad inside torch.autocast"),
        ("decayed together", STAGES, "error", "put all its uses on one stage"),
        ("added together", MLP, "error", "would lose the gradient"),
        ("clipped", {"mesh": "dp=4", "shard": {"linear": "[_, _] partial(dp)"}}, "error", "would lose its gradient"),
        ("reversed", MLP, "warning", "drops Reverse.backward"),
        ("hooked", MLP, "warning", "registers a hook on a tensor"),
        ("root", STAGES, "warning", "is no sum or mean over the samples"),
        ("contrast", STAGES, "warning", "relates the samples of a batch"),
        ("centred", STAGES, "warning", "relates the samples of a batch"),
    ],
)
def test_what_would_change_the_numbers_is_named(ranks, kind, plan, level, text):
    for said in ranks(complaint, kind, plan):
        assert said.startswith(level) and text in said, said


def copied_and_checkpointed():
    model = Mlp()
    parallel = distattr.parallelize(model, rows(), FSDP)
    twin, first = copy.deepcopy(parallel), copy.deepcopy(model)
    step_both(parallel, model, lambda module: checkpoint(module, rows(), use_reentrant=False).square().sum())
    torch.testing.assert_close(twin(rows()), first(rows()))
    with pytest.raises(distattr.InvalidArgument, match="cannot be pickled"):
        pickle.dumps(parallel)


def test_a_module_can_be_copied_and_computed_again(ranks):
    ranks(copied_and_checkpointed)


def usual_recipe(folder):
    def step(module, optimizer):
        module(rows()).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    model = Mlp()
    modules = [model, distattr.parallelize(model, rows(), FSDP), distattr.parallelize(model, rows(), MLP)]
    whole, saving, loading = ((module, torch.optim.Adam(module.parameters(), lr=0.1)) for module in modules)
    step(*whole)
    step(*saving)
    dcp.save(dict(zip(["model", "optim"], get_state_dict(*saving), strict=True)), checkpoint_id=folder)
    training.assert_same_weights(distattr.parallelize(Mlp().to("meta"), rows(), MLP, weights=folder), model)
    state = dict(zip(["model", "optim"], get_state_dict(*loading), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(*loading, model_state_dict=state["model"], optim_state_dict=state["optim"])
    step(*whole)
    step(*loading)
    training.assert_same_weights(loading[0], model)

    torch.save(loading[0].state_dict(), folder / f"{dist.get_rank()}.pt")
    loading[0].load_state_dict(torch.load(folder / f"{dist.get_rank()}.pt"))
    training.assert_same_weights(loading[0], model)


def test_pytorchs_own_recipe_for_checkpoints(ranks, tmp_path):
    ranks(usual_recipe, tmp_path)
