"""Updates against real agents: what a save and a new version may see of them."""

import contextlib
import functools
import itertools
import json
import os
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import commands
import pytest
import torch
import torch.distributed as dist
from commands import distattrd
from safetensors.torch import load_file

import distattr

ROWS, COLUMNS = "[x, _]", "[_, x]"


def plan(sharding):
    return {"mesh": "x=2", "tensors": dict.fromkeys("ab", "parameter int32[8,8]"), "shard": {"*": sharding}}


class Job:
    """A program whose every rank has an agent of its own. Its weights start as zeros."""

    def __init__(self, name, saves):
        self.name, self.saves = name, saves

    def attach(self, rank, **options):
        return distattr.attach(self.name, rank, timeout=60, **options)

    def push(self, sharding):
        return distattr.Client().push(self.name, plan=plan(sharding)).version

    def values(self, label):
        """Returns the distinct elements of a save."""
        merged = self.saves / f"{label}.safetensors"
        distattrd("merge", self.saves / label, merged)
        return distinct(load_file(merged))

    def save(self, label):
        distattrd("save", self.name, label)
        return self.values(label)

    def round(self):
        url = os.environ["DISTATTR_SERVER"] + "/distattr.v1.WeightsService/WaitJob"
        request = urllib.request.Request(url, json.dumps({"name": self.name}).encode(), {"Content-Type": "application/json"})
        with urllib.request.urlopen(request) as answer:
            return json.load(answer)["job"].get("round")

    def await_round(self):
        """Returns once the agents have been asked for a copy, and have had time to make one."""
        deadline = time.monotonic() + 60
        while not self.round():
            assert time.monotonic() < deadline, "no round is waiting for the update"
            time.sleep(0.02)
        time.sleep(0.5)


def distinct(*states):
    return {value for state in states for tensor in state.values() for value in tensor.flatten().tolist()}


def fill(weights, value):
    with weights.updating():
        for tensor in weights.values():
            tensor.fill_(value)


@pytest.fixture
def job(request, start_agent, tmp_path):
    job = Job(request.node.name, tmp_path / "saves")
    job.saves.mkdir()
    job.push(ROWS)
    for rank in "01":
        start_agent(job.name, rank, "--peer-listen", "127.0.0.1:0", "--save-dir", job.saves)
    distattrd("status", job.name, "--wait", "--timeout", "60s")
    return job


@contextlib.contextmanager
def half_a_step(workers, value):
    """Runs the block when a step has written a, but not yet b."""
    with workers[0].updating(), workers[1].updating():
        for weights in workers:
            weights["a"].fill_(value)
        yield
        for weights in workers:
            weights["b"].fill_(value)


def test_a_save_waits_for_the_step(job):
    with half_a_step([job.attach(0), job.attach(1)], 7):
        saving = commands.start("save", job.name, "s")
        job.await_round()
        assert saving.poll() is None
    commands.finish(saving)
    assert job.values("s") == {7}


def test_a_new_version_waits_for_the_step(job):
    workers = [job.attach(0), job.attach(1)]
    with ThreadPoolExecutor() as pool, half_a_step(workers, 7):
        job.push(COLUMNS)
        distattrd("status", job.name, "--wait", "--timeout", "60s")
        attaching = [pool.submit(job.attach, rank, after=1) for rank in range(2)]
        job.await_round()
        assert not any(future.done() for future in attaching)
    assert distinct(*(future.result() for future in attaching)) == {7}


def test_saves_among_steps_each_hold_one_step(job):
    stop, together = threading.Event(), threading.Barrier(2, timeout=60)

    def train(rank):
        weights = job.attach(rank)
        for step in itertools.count(1):
            with weights.updating():
                weights["a"].fill_(step)
                time.sleep(0.002 * rank)
                weights["b"].fill_(step)
            together.wait()
            if stop.is_set():
                together.abort()

    with ThreadPoolExecutor() as pool:
        training = [pool.submit(train, rank) for rank in range(2)]
        try:
            with job.attach(1) as watcher:
                while not watcher["b"].any():
                    time.sleep(0.01)
            saved = [job.save(f"s{i}") for i in range(8)]
        finally:
            stop.set()
    assert all(isinstance(future.exception(), threading.BrokenBarrierError) for future in training)
    assert all(len(values) == 1 for values in saved), saved
    assert min(saved[0]) < min(saved[-1])


def test_an_exception_leaves_it_torn_until_an_update_finishes(job):
    workers = [job.attach(0), job.attach(1)]
    fill(workers[0], 3)
    with pytest.raises(KeyError), workers[1].updating():
        workers[1]["a"].fill_(3)
        raise KeyError
    with pytest.raises(RuntimeError, match="ranks 1 began an update and never finished it"):
        job.save("torn")
    assert not list(job.saves.glob("torn"))
    with pytest.warns(RuntimeWarning, match="never finished an update"):
        assert job.attach(1).torn
    assert not job.attach(0).torn

    job.push(COLUMNS)
    with pytest.raises(distattr.AttachError, match="never finished it"):
        distattr.attach(job.name, 0, after=1, timeout=3)
    fill(workers[1], 3)
    assert distinct(job.attach(0, after=1), job.attach(1, after=1)) == {3}


def test_a_superseded_worker_is_told_and_reaches_nobody(job):
    old = [job.attach(0), job.attach(1)]
    job.push(COLUMNS)
    distattrd("status", job.name, "--wait", "--timeout", "60s")
    for weights in old:
        fill(weights, 1)
        assert not weights.superseded
    new = [job.attach(0, after=1), job.attach(1, after=1)]
    for weights in old:
        with pytest.warns(RuntimeWarning, match="reach no later worker"):
            fill(weights, 2)
        assert weights.superseded
    assert distinct(*new) == job.save("s") == {1}


def keep_resharding(job, rank):
    """Fills the job from another layout again and again, while rank 0 also saves it."""
    weights, saved = job.attach(rank), []
    source = {name: torch.zeros(8, 4, dtype=torch.int32) for name in "ab"}
    with ThreadPoolExecutor(1) as pool:
        saving = None
        for step in itertools.count(1):
            for tensor in source.values():
                tensor.fill_(step)
            # Odd steps add a block of the caller's own, inside which the ranks also wait for each other.
            with weights.updating() if step % 2 else contextlib.nullcontext():
                distattr.reshard(source, "columns", job.name, out=weights)
            assert distinct(weights) == {step}
            if rank == 0 and saving and saving.done():
                saved.append(saving.result())
                saving = None
            done = torch.tensor(len(saved) == 8)
            dist.broadcast(done, 0)
            if done:
                break
            if rank == 0 and not saving:
                saving = pool.submit(job.save, f"s{len(saved)}")
    assert all(len(values) == 1 for values in saved), saved


def test_resharding_into_attachments_does_not_deadlock_with_saves(job, client, spawn):
    client.push("columns", plan=plan(COLUMNS))
    spawn(2, functools.partial(keep_resharding, job))
