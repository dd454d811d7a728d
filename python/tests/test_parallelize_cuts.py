"""Ops that work along a dim train with that dim cut, and the tensor stays where it is."""

import copy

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
    out[:, 3] += 1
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
