"""Ranks that are given different batches are told so."""

import pytest
import torch
import torch.distributed as dist
from test_parallelize_loop import MLP, Mlp, rows

import distattr
from distattr._parallel.batches import _digest

DIFFERS = "the input 'x' differs between ranks 0 and 2. Every rank passes the same whole batch"


def differing():
    parallel = distattr.parallelize(Mlp(), rows(), MLP)
    odd = dist.get_rank() == 2
    with pytest.raises(distattr.InvalidArgument, match=DIFFERS):
        parallel(rows().flip(0) if odd else rows())
    parallel(rows() * (1 + 1e-5) if odd else rows())
    parallel(rows())
    parallel(rows())
    # A difference that starts later is found too.
    with pytest.raises(distattr.InvalidArgument, match=DIFFERS):
        parallel(rows() + odd)


def test_different_batches_are_refused(ranks):
    ranks(differing)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool, torch.bfloat16, torch.float64, torch.complex64])
@pytest.mark.parametrize("shape", [(4, 8), (512, 4096)])
def test_digests_tell_batches_apart(dtype, shape):
    generator = torch.Generator().manual_seed(0)
    first, second = [torch.randint(2 if dtype == torch.bool else 200, shape, generator=generator).to(dtype) for _ in range(2)]
    value, margin = _digest(first)
    assert _digest(first.t().contiguous().t())[0] == value
    assert abs(_digest(second)[0] - value) > margin
    assert abs(_digest(first.flip(0))[0] - value) > margin


def test_odd_values_have_a_digest():
    least = torch.finfo(torch.float64).min
    for tensor in [torch.empty(0, 3), torch.tensor(2.0), torch.tensor([torch.nan, -torch.inf, least], dtype=torch.float64)]:
        assert torch.tensor(_digest(tensor)).isfinite().all()
