"""PyTorch's composite ops train on shards. Most of these are run with other arguments than the export has, or as other ops."""

import copy

import pytest
import torch
import training
from torch import nn

import distattr


def views(y):
    left, right = y.hsplit([4])
    wide = y.sum_to_size(8, 1).expand_as(y) / 16 + y.T.mT.view_as(y)
    return torch.hstack([right.narrow(1, 2, 6), left * 2, wide.unfold(0, 1, 1).squeeze(2)])


def algebra(y):
    matrices = y.unflatten(1, (4, 4)) + 4 * torch.eye(4, dtype=y.dtype)
    solved = torch.linalg.solve(matrices.mT, matrices.tanh()).diagonal(0, 1, 2)
    return solved * torch.linalg.det(matrices)[:, None] / 256 + torch.fft.rfft(y).abs()[:, :4]


def products(y):
    return torch.tensordot(y, y, ([1], [1])) / 16 + torch.cdist(y, y.flipud() + 1) + torch.kron(y[:, :2], y[:1, :4])


class Composite(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, nn.Linear(4, 16)

    def forward(self, x):
        return self.function(self.layer(x)).sin().mean()


def batch(step):
    return (torch.randn(8, 4, generator=torch.Generator().manual_seed(step), dtype=torch.float64),)


def train(function):
    torch.manual_seed(0)
    model = Composite(function).double()
    plan = {"mesh": "dp=2,tp=2", "shard": {"layer.weight": "[tp, _]", "x": "[dp(sizes=3+5), _]"}}
    parallel = distattr.parallelize(model, batch(0), plan)
    received = training.train_both(parallel, copy.deepcopy(model), batch, steps=3)
    program = training.program_of(parallel)
    assert not [warning for warning in program["warnings"] if "no rule" in warning]
    return sum(received) - training.ring(12, 4), int(program["recvBytes"])


@pytest.mark.parametrize("function", [views, algebra, products])
def test_three_steps(ranks, function):
    for received, planned in ranks(train, function):
        assert received == planned
