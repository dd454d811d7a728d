"""A real server and real agents for the tests. $DISTATTRD is the command."""

import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
DISTATTRD = os.environ.get("DISTATTRD", str(ROOT / "bin" / "distattrd"))
sys.path.insert(0, str(ROOT / "python"))


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    command = [DISTATTRD, "serve", "--json", "--listen", "127.0.0.1:0", "--etcd-listen", "", "--data-dir", tmp_path_factory.mktemp("etcd")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            yield json.loads(process.stdout.readline())["url"]
        finally:
            process.terminate()


@pytest.fixture(autouse=True)
def environment(server, tmp_path, monkeypatch):
    monkeypatch.setenv("DISTATTR_SERVER", server)
    monkeypatch.setenv("DISTATTR_SOCKET_DIR", str(tmp_path / "sockets"))
    monkeypatch.setenv("DISTATTRD", DISTATTRD)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "python"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture
def client():
    import distattr

    return distattr.Client()


class Agent(subprocess.Popen):
    def until(self, version, state):
        """Returns the report with which the agent reaches a state."""
        for line in self.stdout:
            report = json.loads(line)
            if report["version"] == str(version) and report["state"] != "loading":
                assert report["state"] == state, report
                return report
        raise AssertionError("the agent has exited")


@pytest.fixture
def start_agent():
    agents = []

    def start(name, ranks, *flags, device="host"):
        agents.append(Agent([DISTATTRD, "agent", name, "--json", "--ranks", ranks, "--device", device, *flags], stdout=subprocess.PIPE))
        return agents[-1]

    yield start
    for agent in agents:
        with agent:
            agent.terminate()


def _rank(rank, size, store, body):
    import datetime

    import torch
    import torch.distributed as dist
    import torch.distributed.nn  # before the group exists: see "Limits" in docs/training.md

    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=120), size, rank)
    try:
        body(rank)
        dist.barrier()
    except BaseException:  # pytest's failures are no Exceptions, and would be lost
        raise RuntimeError(traceback.format_exc()) from None
    dist.destroy_process_group()


@pytest.fixture(scope="session")
def rank_pool(server, tmp_path_factory):
    from ranks import Pool

    pool = Pool(tmp_path_factory.mktemp("ranks"), {"DISTATTRD": DISTATTRD, "DISTATTR_SERVER": server, "GLOO_SOCKET_IFNAME": "lo"})
    yield pool
    pool.stop()


@pytest.fixture
def ranks(rank_pool):
    """Runs body(*args) on four gloo ranks that tests share, and returns each one's result."""
    return rank_pool.run


@pytest.fixture
def spawn(tmp_path):
    """Runs body(rank) in so many processes over gloo."""
    import torch.multiprocessing

    return lambda size, body: torch.multiprocessing.spawn(_rank, (size, tmp_path / "store", body), size)
