"""Ranks that are given different batches are told so."""

import math

import pytest
import torch
import torch.distributed as dist
from test_parallelize_loop import MLP, Mlp, rows

import distattr
from distattr._parallel.batches import BatchCheck, _digest
from distattr._parallel.world import World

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


def validating():
    parallel = distattr.parallelize(Mlp(), rows(), MLP)
    for _ in range(5):
        parallel(rows())
    with torch.no_grad(), pytest.raises(distattr.InvalidArgument, match=DIFFERS):
        parallel(rows(seed=int(dist.get_rank() == 2)))


def test_validation_is_checked_too(ranks):
    ranks(validating)


def without_values():
    check, odd = BatchCheck(World.current()), dist.get_rank() == 0
    check.check({"x": rows().to("meta") if odd else rows()}, 0)
    with pytest.raises(distattr.Error, match="rank 0: "):
        check.check({"x": rows().to_sparse() if odd else rows()}, 0)


def test_an_input_that_cannot_be_sampled_leaves_no_rank_waiting(ranks):
    ranks(without_values)


def differ(first, second):
    (ours, margin), (theirs, _) = _digest(first), _digest(second)
    return math.dist(ours, theirs) > margin


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool, torch.bfloat16, torch.float64, torch.complex64])
@pytest.mark.parametrize("shape", [(4, 8), (512, 4096)])
def test_digests_tell_batches_apart(dtype, shape):
    generator = torch.Generator().manual_seed(0)
    first, second = [torch.randint(2 if dtype == torch.bool else 200, shape, generator=generator).to(dtype) for _ in range(2)]
    assert not differ(first, first.t().contiguous().t())
    assert differ(first, second)
    assert differ(first, first.flip(0))


def test_a_large_mean_hides_no_difference():
    generator = torch.Generator().manual_seed(0)
    for _ in range(100):
        assert differ(*(1000 + 5 * torch.randn(2, 8, 64, generator=generator)))


def test_odd_tensors_have_a_digest():
    least = torch.finfo(torch.float64).min
    huge = torch.ones(1).expand(1 << 20, 1 << 20)
    for tensor in [torch.empty(0, 3), torch.tensor(2.0), huge, torch.tensor([torch.nan, -torch.inf, least], dtype=torch.float64)]:
        sums, margin = _digest(tensor)
        assert all(map(math.isfinite, [*sums, margin]))
