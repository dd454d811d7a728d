"""Tensors for the tests, and the plain way to cut them."""

import torch


def counting(*shape):
    return torch.arange(float(torch.Size(shape).numel())).view(shape)


def shard_of(whole, view):
    for dim, ranges in enumerate(view.ranges):
        whole = whole.index_select(dim, torch.tensor([i for start, stop in ranges for i in range(start, stop)], dtype=torch.long))
    return whole
