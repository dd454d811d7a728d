"""Ops that work along a dim, and attention, train with that dim cut."""

import copy

import models
import pytest
import torch
import torch.nn.functional as F
import training
from torch import nn

import distattr

WIDTH = 256


class Wide(nn.Module):
    """Has a layer whose outputs are cut, and a function of those."""

    def __init__(self, function):
        super().__init__()
        self.function, self.first, self.wide = function, nn.Linear(4, 4), nn.Linear(4, WIDTH)
        self.scale, self.bias = nn.Parameter(torch.rand(WIDTH)), nn.Parameter(torch.rand(WIDTH))
        self.register_buffer("classes", torch.rand(WIDTH))

    def forward(self, x, labels):
        return FUNCTIONS[self.function](self, self.wide(self.first(x)), labels)


def score(m, y):
    return (y * m.classes).sin().mean()


def filled(m, y, labels):
    out = y.new_zeros(8, 2 * WIDTH)
    out[:, :WIDTH] = y.tanh()
    out[:, WIDTH:] = y * m.scale
    out[2] *= 3
    return out.square().mean()


FUNCTIONS = {
    "cross entropy": lambda m, y, labels: F.cross_entropy(y, labels, ignore_index=3),
    "smoothed and weighted": lambda m, y, labels: F.cross_entropy(y, labels, m.classes, reduction="sum", label_smoothing=0.1) / 8,
    "log softmax and its loss": lambda m, y, labels: F.nll_loss(y.log_softmax(1), labels),
    "softmax": lambda m, y, labels: score(m, 50 * y.softmax(1)) + y.logsumexp(1).square().mean() / 50,
    "layer norm": lambda m, y, labels: score(m, F.layer_norm(y, (WIDTH,), m.scale, m.bias)),
    "rms norm": lambda m, y, labels: score(m, F.rms_norm(y, (WIDTH,), m.scale)),
    "other norms": lambda m, y, labels: score(m, y / y.std(1, keepdim=True) + y / torch.linalg.vector_norm(y, dim=1, keepdim=True)),
    "top k": lambda m, y, labels: (y.topk(3)[0] * y.topk(3)[1] / WIDTH).mean() + y.min(1)[0].square().mean(),
    "gather and scatter": lambda m, y, labels: score(m, y.scatter(1, labels[:, None], y.gather(1, WIDTH - 1 - labels[:, None]) * 2)),
    "halves filled": filled,
    "steps and ranges": lambda m, y, labels: (y[:, ::2] * y[:, 1::2]).sin().mean() + y[:, 5:-9].square().mean() + y[:, -3].cos().mean(),
    "triangle": lambda m, y, labels: score(m, y.tril(100) + y[torch.arange(8)[:, None], torch.arange(WIDTH)]),
    "write in place": lambda m, y, labels: score(m, y.tanh().clone().index_add_(1, labels[:1], y.sum(1, keepdim=True) / 50)),
}
COLUMNS = {"wide.weight": "[tp, _]"}
PLANS = {
    "even": {"mesh": "tp=4", "shard": COLUMNS},
    "uneven, with rows": {"mesh": "dp=2,tp=2", "shard": {"wide.weight": "[tp(sizes=200+56), _]", "x": "[dp(sizes=3+5), _]"}},
}


def batch(step):
    generator = torch.Generator().manual_seed(step)
    labels = torch.randint(WIDTH, (8,), generator=generator).index_fill(0, torch.tensor([1, 2]), 3)
    return torch.randn(8, 4, generator=generator, dtype=torch.float64), labels


def train(function, plan):
    torch.manual_seed(0)
    model = Wide(function).double()
    parallel = distattr.parallelize(model, batch(0), plan)
    received = training.train_both(parallel, copy.deepcopy(model), batch, steps=3)
    return sum(received) - training.ring(12, 4), int(training.program_of(parallel)["recvBytes"])


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_three_steps(ranks, function, plan):
    for received, planned in ranks(train, function, PLANS[plan]):
        assert received == planned
        assert plan != "even" or planned < 8 * WIDTH * 8 // 4  # a shard of the tensor


def test_microbatches_are_weighed_by_their_labels(ranks):
    ranks(train, "cross entropy", {"mesh": "pp=2,tp=2", "pipeline": {"axis": "pp", "microbatches": 2}, "shard": COLUMNS})


def train_by_context(key_heads, way):
    torch.manual_seed(0)
    model = models.llama(key_heads=key_heads, attention="eager" if way == "written out" else "sdpa").double()
    if way == "causal":
        model = Causal(key_heads).double()
    parallel = distattr.parallelize(model, models.tokens(0), {"mesh": "cp=4", "shard": {"{input_ids,labels}": "[_, cp]"}})
    received = training.train_both(parallel, copy.deepcopy(model), models.tokens, steps=3)
    program = training.program_of(parallel)
    moves = [instruction["move"] for instruction in program["instructions"] if instruction.get("move")]
    kinds = {step["kind"] for move in moves for step in program["routes"][move["route"]]["steps"] if step["group"]}
    return sum(received) - training.ring(12, 4), int(program["recvBytes"]), kinds


class Causal(nn.Module):
    """Has attention that makes its own mask, and a loss on the next token."""

    def __init__(self, key_heads):
        super().__init__()
        self.key_heads, self.embed = key_heads, nn.Embedding(models.VOCABULARY, 16)
        self.kv, self.head = nn.Linear(16, 8 * key_heads), nn.Linear(16, models.VOCABULARY)

    def forward(self, input_ids, labels):
        x = self.embed(input_ids)
        k, v = self.kv(x).unflatten(2, (2, self.key_heads, 4)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(x.unflatten(2, (4, 4)).transpose(1, 2), k, v, is_causal=True, enable_gqa=True)
        return F.cross_entropy(self.head(x + y.transpose(1, 2).flatten(2))[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


@pytest.mark.parametrize("way", ["fused", "written out", "causal"])
@pytest.mark.parametrize(("key_heads", "kind"), [(1, "all_gather"), (4, "all_to_all")])
def test_context_parallelism(ranks, way, key_heads, kind):
    for received, planned, kinds in ranks(train_by_context, key_heads, way):
        assert received == planned
        assert kind in kinds and (way == "causal" or len(kinds) == 1)  # that also moves labels
