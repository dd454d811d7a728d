"""Proves the ops that reduce, read or write along a dim that is cut."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from exports import export_function
from plans import MESHES, random_plan, some_variables

aten = torch.ops.aten
x, labels, pixels = torch.zeros(6, 12), torch.zeros(6, dtype=torch.long), torch.zeros(6, 4, dtype=torch.long)


def exponentials(x, image):
    masked = x.masked_fill(x[:, :1] > 0, -torch.inf)
    return x.softmax(1), image.log_softmax(-2), image.logsumexp((0, 2), keepdim=True), aten._safe_softmax(masked, 1), masked.logsumexp(1)


def losses(x, labels, image, pixels, class_variance):
    labels = labels * 3
    return (
        F.cross_entropy(x, labels),
        F.cross_entropy(x, labels, class_variance, ignore_index=3, label_smoothing=0.2),
        F.cross_entropy(image, pixels, reduction="none", label_smoothing=0.1),
        F.cross_entropy(x[0], labels[0], reduction="sum"),
        F.nll_loss(image, pixels, ignore_index=2),
        *aten.nll_loss_forward(x, labels, class_variance, 2, 0),
    )


def norms(x, image, scale, bias):
    return (
        F.layer_norm(x, (12,), scale, bias),
        *aten.native_layer_norm(image, (8, 4), None, None, 1e-3),
        F.rms_norm(x, (12,), scale),
        torch.linalg.vector_norm(x, dim=1, keepdim=True),
        torch.linalg.vector_norm(image, 3, (0, 1)),
        image.var(1),
        x.std(),
        *torch.var_mean(x, 1, correction=0, keepdim=True),
    )


def best(x, image):
    ties = (x * 10).round()
    return *x.topk(2), *image.topk(1, 1, largest=False), *x.topk(5), ties.argmax(1), *ties.min(1, keepdim=True), *image.max(0)


def gradients(x, dy, scale):
    _, mean, inverse = aten.native_layer_norm(x, (12,), scale, scale, 1e-3)
    return (
        *aten.native_layer_norm_backward(dy, x, (12,), mean, inverse, scale, scale, (True, True, True)),
        aten._softmax_backward_data(dy, x, 1, x.dtype),
        aten._log_softmax_backward_data(dy, x, 0, x.dtype),
    )


def indexed(x, pixels, values, labels):
    distinct = labels[:1] + torch.arange(4) * 2
    return (
        x.gather(1, pixels * 3),
        x.scatter(1, pixels * 3, -1.0),
        x.scatter_add(1, pixels * 3, values),
        x.index_add(1, pixels[0], values),
        (x * 2).index_copy_(1, distinct, values),
        x.index_put((pixels - 2, pixels * 3), values, accumulate=True),
    )


CASES = {
    exponentials: ((x, torch.zeros(6, 8, 4)), {"exponentials"}),
    losses: ((x, labels, torch.zeros(6, 8, 4), pixels, x[0]), {"cross_entropy", "label_score", "mean_loss"}),
    norms: ((x, torch.zeros(6, 8, 4), x[0], x[0]), {"moments", "mean_square", "vector_norm"}),
    best: ((torch.zeros(6, 96), torch.zeros(24, 24, 4)), {"top_k"}),
    gradients: ((x, x, x[0]), {"layer_norm_gradient", "softmax_gradient"}),
    indexed: ((x, pixels, torch.zeros(6, 4), labels), {"lookup"}),
}


@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_under_random_shardings(function, prove):
    inputs, needed = CASES[function]
    model, rng, features = export_function(function, *inputs), np.random.default_rng(5), set()
    for mesh in MESHES[:5] * 4:
        run = prove(model, random_plan(mesh, some_variables(model, rng, 0.9, 0), rng))
        assert run.summary["opsWithoutRule"] == 0
        features.update(run.features())
    assert features >= needed


@pytest.mark.parametrize("function", [lambda x: x.softmax(1), lambda x: F.layer_norm(x, (4096,)), lambda x: x.topk(2)[0]])
def test_the_tensor_stays_where_it_is(function, prove):
    run = prove(export_function(function, torch.zeros(2, 4096)), {"mesh": "x=4", "shard": {"x": "[_, x]"}})
    assert 0 < int(run.summary["recvBytes"]) <= 3 * 2 * 4 * 8


def test_a_short_row_is_gathered_where_its_best_elements_would_take_more(prove):
    run = prove(export_function(lambda x: x.topk(4)[1], torch.zeros(1, 16)), {"mesh": "x=4", "shard": {"x": "[_, x]"}})
    assert int(run.summary["recvBytes"]) == 12 * 4


def test_a_rank_may_hold_fewer_elements_than_are_picked(prove):
    model = export_function(lambda x: (*x.topk(3), *x.topk(3, largest=False)), torch.zeros(2, 400))
    assert "top_k" in prove(model, {"mesh": "x=3", "shard": {"x": "[_, x(sizes=1+199+200)]"}}).features()


def test_nan_wins_a_minimum_and_a_maximum(prove):
    def extremes(x):
        x = x.masked_fill(torch.arange(96) == 70, torch.nan)
        return x.min(1)[1], x.argmin(1), x.argmax(1), x.topk(2, largest=False)[1], x.min(1)[0].isnan()

    assert "top_k" in prove(export_function(extremes, torch.zeros(2, 96)), {"mesh": "x=2", "shard": {"x": "[_, x]"}}).features()
