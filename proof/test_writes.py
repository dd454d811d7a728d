"""Proves that a write reaches every name of its tensor, and that nothing reads the tensor too early."""

import pytest
import torch
from exports import export_function

x = torch.zeros(8, 16)


def gathered_after_a_list(x):
    a, b = x[:, 0].sin(), x[:, 1].cos()
    torch._foreach_mul_([a], 2)
    return a.cumsum(0) + b.cumsum(0)


def grid_of_a_list(x):
    column = x[:, 0] * 1
    rows, columns = torch.meshgrid(column, x[:, 2] * 1, indexing="ij")
    torch._foreach_add_([column], [x[:, 1]])
    return rows * columns


def broadcast_of_a_list(x):
    row = x[0] * 1
    wide, other = torch.broadcast_tensors(row, x.sin())
    torch._foreach_add_([row], [x[1]])
    return wide * other


def view_from_a_body(x):
    a = x.sin()
    with torch.no_grad():
        top = a[:3]
    top.cumsum_(0)
    return a * 1


def view_from_a_body_of_a_later_write(x):
    a = x.sin()
    with torch.no_grad():
        top = a[:3]
    a.cumsum_(0)
    return top * 1


def two_views_from_a_body(x):
    with torch.no_grad():
        a = x.sin()
        top = a[:3]
    top.cumsum_(0)
    return a * 1


def input_written_in_a_body_and_after(x):
    with torch.no_grad():
        x.mul_(2)
    return x.cumsum_(0) * 1


def fused_step(x):
    a = x.sin()
    momentum = x * 2
    settings = {"weight_decay": 0.0, "momentum": 0.5, "lr": 0.5, "dampening": 0.0}
    torch._fused_sgd_([a], [x.cos()], [momentum], **settings, nesterov=False, maximize=False, is_first_step=False)
    return a + momentum


@pytest.mark.parametrize(
    "function",
    [
        gathered_after_a_list,
        grid_of_a_list,
        broadcast_of_a_list,
        view_from_a_body,
        view_from_a_body_of_a_later_write,
        two_views_from_a_body,
        input_written_in_a_body_and_after,
        fused_step,
    ],
    ids=lambda f: f.__name__,
)
def test_a_write_is_seen(function, prove):
    model = export_function(function, x)
    for sharding in ("[x, _]", "[_, x]"):
        prove(model, {"mesh": "x=4", "shard": {"x": sharding}})


def test_an_updated_view_is_never_a_copy(prove):
    def function(x):
        a = x.t().sin()
        torch._foreach_add_([a.t().view(-1)], 1)
        return a * 1

    # A gathered tensor is dense in another order than the model's. A reshape would copy it, and lose the write.
    with pytest.raises(AssertionError, match="view size is not compatible"):
        prove(export_function(function, x), {"mesh": "x=4", "shard": {"x": "[x, _]"}})
