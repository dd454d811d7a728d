"""Trains a model under a plan beside the unsharded one, on each rank."""

import contextlib
import copy
import inspect
from unittest import mock

import models
import torch
import torch.distributed as dist

import distattr

# transformers computes norms and rotations in float32 even in a model of float64.
TOLERANCE = {"rtol": 2e-5, "atol": 2e-6}


def ring(size, ranks):
    """Returns what a rank receives in an all-reduce."""
    return 2 * (size - size // ranks)


@contextlib.contextmanager
def traffic():
    """Yields a list with the bytes that this rank receives in each call of torch.distributed. A reduction counts as a ring does."""
    received = []

    def others(size, arguments):
        return size - size // dist.get_world_size(arguments.get("group"))

    counts = {
        "all_reduce": lambda a: ring(a["tensor"].nbytes, dist.get_world_size(a.get("group"))),
        "all_gather_into_tensor": lambda a: others(a["output_tensor"].nbytes, a),
        "reduce_scatter_tensor": lambda a: others(a["input"].nbytes, a),
        "all_to_all_single": lambda a: a["output"].nbytes,
        "recv": lambda a: a["tensor"].nbytes,
    }

    def counting(real, count):
        def call(*args, **kwargs):
            received.append(count(inspect.signature(real).bind(*args, **kwargs).arguments))
            return real(*args, **kwargs)

        return call

    with mock.patch.multiple(dist, **{name: counting(getattr(dist, name), count) for name, count in counts.items()}):
        yield received


def program_of(parallel):
    return parallel._first.runner.program.message


def assert_same_weights(parallel, model, **tolerance):
    """Checks this rank's own shards, and so every replica."""
    wanted = model.state_dict()
    held = [*parallel.named_parameters(), *((name, buffer) for name, buffer in parallel.named_buffers() if name in wanted)]
    assert held
    for name, shard in held:
        part = wanted[name]
        for dim, ranges in enumerate(parallel.ranges(name)):
            part = part.index_select(dim, torch.tensor([i for start, stop in ranges for i in range(start, stop)], dtype=torch.long))
        torch.testing.assert_close(shard.detach(), part, **(tolerance or TOLERANCE), msg=lambda text, name=name: f"{name}: {text}")


def train_both(parallel, model, batches, steps=5):
    """Trains both alike, compares them, and returns the bytes that this rank received in the last step."""
    optimizers = [torch.optim.SGD(module.parameters(), lr=0.05, momentum=0.5) for module in (parallel, model)]
    for step in range(steps):
        with traffic() as received:
            losses = [module(*batches(step)) for module in (parallel, model)]
            for loss, optimizer in zip(losses, optimizers, strict=True):
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        torch.testing.assert_close(*losses, **TOLERANCE)
    assert_same_weights(parallel, model)
    return received


def one_step(module, batch):
    loss = module(*batch)
    module.zero_grad()
    loss.backward()
    torch.optim.SGD(module.parameters(), lr=0.5).step()
    return loss.detach()


def check_plan(name, plan, settings=None):
    """Trains a model for five steps, and returns the bytes that this rank received in one, and those that its program gives."""
    model, batches = models.make(name, **(settings or {}))
    parallel = distattr.parallelize(model, batches(0), plan)
    return besides_agreeing(parallel, train_both(parallel, copy.deepcopy(model), batches))


def besides_agreeing(parallel, received):
    """Returns the bytes of a step's calls that its program accounts for, and those that the program gives."""
    program = program_of(parallel)
    # The step must not be the first, second, fourth and so on, in which the ranks also compare their batches.
    # A step also has three words in which the ranks agree on the call. A pipeline then tells its other stages the loss and its weight.
    besides = ring(12, 4)
    if stages := len(program["pipelineRanks"]):
        besides += 8 * (not program["outputs"][0]["value"]) + ring(4, stages) * (program["microbatches"] > 1)
    return sum(received) - besides, int(program["recvBytes"])
