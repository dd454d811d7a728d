"""Proves that ops stay where the data is, and that attention is right when its sequence is cut."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from exports import export_function, export_module
from plans import MESHES, random_plan, some_variables
from torch import nn

x = torch.zeros(8, 16)


def received(run):
    return {c["kind"]: int(c["recvBytes"]) for c in run.summary["collectives"]}


def filled(x):
    for _ in range(6):
        out = x.new_empty(8, 16)
        out[:, :8] = x[:, 8:].sin()
        out[:, 8:] = x[:, :8]
        out[:, 3] *= 2
        x = out
    return x


def halves(x):
    out = x.new_empty(8, 32)
    out[:, :16] = x
    out[:, 16:] = x.cos()
    return out


def interleaved(x):
    out = x * 2
    out[:, 1::2] = x[:, ::2] * x[:, 1::2]
    return out.slice_scatter(x[:, 2::4], 1, 3, None, 4)


def padding_mask(x):
    return (x > 0)[torch.arange(8)[:, None, None], (torch.arange(16) + 0)[None, None]] & (x[:, :, None] > 0)


def moved_indexes(x):
    rows = torch.arange(8)
    rows[:4].add_(4)
    return x[rows] + x


def written_by_argument(x):
    out, rows = x * 1, torch.arange(8)
    first = out[:, :4]
    torch.mul(x[:, :4], 0, out=out[:, 2:13:3])
    torch._foreach_add_([out], [x])
    torch._foreach_mul_([rows], 0)
    return out[rows] + first.sum()


def written_again(x):
    out, values, order = torch.ones(8, 16), torch.zeros(8, 16), torch.zeros(8, 16, dtype=torch.long)
    first, last = out[:, :4], values[4:]
    torch.mul(x, 2, out=out)
    out.add_(x)
    torch.sort(x, 1, out=(values, order))
    column = x[:, 0] * 1
    rows, columns = torch.meshgrid(column, x[0], indexing="ij")
    column.add_(x[:, 1])
    return first * 1, out * 1, last * 1, rows * columns


def triangles(x):
    return x.tril(1) + torch.ones(8, 16).triu(-2) * x + torch.arange(40, 8, -2)


@pytest.mark.parametrize(
    ("function", "sharding"),
    [
        (filled, "[x, _]"),
        (halves, "[_, x]"),
        (interleaved, "[_, x]"),
        (padding_mask, "[x, _]"),
        (triangles, "[x, _]"),
        (triangles, "[_, x]"),
        (lambda x: x[:, 3:-2].exp(), "[_, x]"),
    ],
)
def test_nothing_moves_and_nothing_is_built_whole(function, sharding, prove):
    run = prove(export_function(function, x), {"mesh": "x=4", "shard": {"x": sharding}})
    assert received(run) == {}
    assert max(np.prod(run.ranks[0].shape_of(name)) for name in run.ranks[0].values) <= (512 if function is padding_mask else 64)


@pytest.mark.parametrize(("function", "most"), [(lambda x: x[:, -1], 2 * 32), (lambda x: x[:, -1:] * x, 32)])
def test_one_column_moves_alone(function, most, prove):
    assert 0 < sum(received(prove(export_function(function, x), {"mesh": "x=4", "shard": {"x": "[_, x]"}})).values()) <= most


def test_a_mean_over_uneven_shares_moves_one_number(prove):
    model = export_function(lambda x: F.mse_loss(x[:, :-1], x.cos()[:, :-1]) + x[:5].mean(), x)
    assert sum(received(prove(model, {"mesh": "x=2,y=3", "shard": {"x": "[x, y]"}})).values()) < 16


@pytest.mark.parametrize(
    "function",
    [filled, halves, interleaved, padding_mask, moved_indexes, written_by_argument, written_again, triangles],
    ids=lambda f: f.__name__,
)
def test_under_random_shardings(function, prove):
    model, rng = export_function(function, x), np.random.default_rng(7)
    for mesh in MESHES[:5] * 3:
        # A view that is written through has the sharding of its tensor.
        free = {name: shape for name, shape in some_variables(model, rng, 1, 0.3).items() if re.fullmatch(r"x|(sin|cos|gt|tri).*", name)}
        prove(model, random_plan(mesh, free, rng))


def test_a_stated_cut_that_a_view_cannot_keep_is_refused(lower):
    with pytest.raises(RuntimeError, match='"new_empty" cannot be sharded as stated.*cut only the dims that all the views keep'):
        lower(export_function(filled, x), {"mesh": "x=4", "shard": {"new_empty": "[_, x]"}})


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 64, bias=False)

    def forward(self, x, labels):
        return F.cross_entropy(self.head(x)[:, :-1].reshape(-1, 64), labels[:, 1:].reshape(-1))


@pytest.mark.parametrize("joint", [False, True])
def test_a_loss_on_shifted_logits_moves_only_labels(joint, prove):
    model = export_module(Shifted(), (torch.zeros(2, 16, 4), torch.zeros(2, 16, dtype=torch.long)), joint)
    run = prove(model, {"mesh": "x=4", "shard": {"x": "[_, x, _]", "labels": "[_, x]"}})
    labels, loss, gradient = (1 + joint) * 2 * 16 * 8, 24, joint * 2 * 64 * 4 * 4 * 3 // 4
    assert sum(received(run).values()) <= labels + loss + gradient


class Attention(nn.Module):
    def __init__(self, way, key_heads):
        super().__init__()
        self.way, self.key_heads = way, key_heads
        self.q, self.kv, self.out = nn.Linear(8, 16), nn.Linear(8, 4 * key_heads), nn.Linear(16, 8)

    def forward(self, x):
        q = self.q(x).view(1, 16, 8, 2).transpose(1, 2)
        k, v = self.kv(x).view(1, 16, 2, self.key_heads, 2).permute(2, 0, 3, 1, 4)
        if self.way == "grouped":
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        elif self.way == "fused":
            y = F.scaled_dot_product_attention(q, *(t.repeat_interleave(8 // self.key_heads, 1) for t in (k, v)), is_causal=True)
        else:
            k, v = (t.repeat_interleave(8 // self.key_heads, 1) for t in (k, v))
            scores = (q @ k.transpose(2, 3)).masked_fill(torch.ones(16, 16, dtype=torch.bool).triu(1), -torch.inf)
            y = scores.softmax(-1) @ v
        return (x + self.out(y.transpose(1, 2).flatten(2))).square().sum()


@pytest.mark.parametrize("way", ["fused", "grouped", "written out"])
@pytest.mark.parametrize("sharding", ["[_, x, _]", "[_, x(blocks=2), _]"])
def test_context_parallelism_takes_the_cheaper_way(way, sharding, prove):
    head = 16 * 2 * 4
    for key_heads, kind, bytes_ in (1, "all_gather", 2 * head * 3 // 4), (8, "all_to_all", 4 * 8 * head * 3 // 16):
        run = prove(export_module(Attention(way, key_heads), (torch.zeros(1, 16, 8),)), {"mesh": "x=4", "shard": {"x": sharding}})
        assert received(run) == {kind: bytes_, "all_reduce": 6}


def test_a_causal_mask_joins_one_of_booleans(prove):
    def attend(x):
        return F.scaled_dot_product_attention(
            x, x[:, :1], x[:, :1], torch.arange(8) % 3 < torch.full((8, 1), 2), is_causal=True, enable_gqa=True
        )

    run = prove(export_function(attend, torch.zeros(1, 8, 8, 4)), {"mesh": "x=4", "shard": {"x": "[_, _, x, _]"}})
    assert any("causalRows" in op for op in run.ranks[1].ops_run)


@pytest.mark.parametrize("way", ["fused", "written out"])
@pytest.mark.parametrize("key_heads", [2, 8])
def test_attention_and_its_gradient_under_random_shardings(way, key_heads, prove):
    model, rng = export_module(Attention(way, key_heads), (torch.zeros(1, 16, 8),), joint=True), np.random.default_rng(8)
    for mesh in MESHES[:5]:
        spec = random_plan(mesh, some_variables(model, rng, 0.2, 0), rng)
        prove(model, {**spec, "shard": {**spec["shard"], "x": "[_, x, _]"}})
