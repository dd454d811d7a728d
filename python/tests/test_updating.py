"""The worker's side of updates, against a scripted agent. The real one cannot be made to pause or to be old."""

import contextlib
import json
import os
import queue
import signal
import socket
import struct
import threading
import warnings

import pytest

import distattr

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

OLD = {
    "waiting": "",
    "error": "",
    "version": "3",
    "host": True,
    "view": {"rank": 0, "tensors": [], "graphRegionBytes": "0"},
    "variablePieces": [],
    "graphPieces": [],
    "meshes": [],
    "tensorMeshes": [],
}
NEW = OLD | {"commit": "c3", "weights": {"id": "s1", "checkpoint": "f00d"}, "unfilled": ["inv_freq"], "torn": False}


class ScriptedAgent:
    """Serves one worker, and lists its actions. It answers them while `free` is set."""

    def __init__(self, folder, answer):
        self.actions, self.heard, self.superseded = [], queue.Queue(), False
        self.free = threading.Event()
        self.free.set()
        self.listener = socket.socket(socket.AF_UNIX)
        with contextlib.chdir(folder):
            self.listener.bind("m.0.sock")
        self.listener.listen()
        self.thread = threading.Thread(target=self.serve, args=[answer], daemon=True)
        self.thread.start()

    def serve(self, answer):
        with self.listener:
            self.worker, _ = self.listener.accept()
        with self.worker, contextlib.suppress(ConnectionError):
            self.read()
            self.write(answer)
            for request in iter(self.read, None):
                self.actions.append(request["action"])
                self.heard.put(request["action"])
                self.free.wait()
                self.write({"superseded": self.superseded})

    def read(self):
        size = self.worker.recv(4, socket.MSG_WAITALL)
        return json.loads(self.worker.recv(int.from_bytes(size, "little"), socket.MSG_WAITALL)) if size else None

    def write(self, message):
        body = json.dumps(message).encode()
        for byte in struct.pack("<I", len(body)) + body:
            self.worker.send(bytes([byte]))

    def die(self):
        self.worker.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def attached(tmp_path):
    def start(answer=NEW, timeout=30):
        return ScriptedAgent(tmp_path, answer), distattr.attach("m", 0, socket_dir=tmp_path, timeout=timeout)

    return start


def test_says_which_weights_it_holds(attached):
    _, weights = attached()
    assert (weights.commit, weights.state, weights.checkpoint) == ("c3", "s1", "f00d")
    assert (weights.unfilled, weights.torn, weights.superseded) == (("inv_freq",), False, False)


def test_warns_of_torn_weights(attached):
    with pytest.warns(RuntimeWarning, match="never finished an update") as caught:
        _, weights = attached(NEW | {"torn": True})
    assert weights.torn and caught[0].filename == __file__


def test_an_older_agent_is_sent_nothing(attached):
    agent, weights = attached(OLD)
    assert (weights.commit, weights.state, weights.checkpoint, weights.unfilled, weights.torn) == ("", "", "", (), False)
    with weights.updating():
        pass
    weights.close()
    agent.thread.join(30)
    assert not agent.thread.is_alive() and agent.actions == []


def test_nested_blocks_count_once(attached):
    agent, weights = attached()
    with weights.updating():
        with weights.updating():
            pass
        assert agent.actions == ["begin"]
    assert agent.actions == ["begin", "end"]


def test_an_exception_abandons_even_if_an_outer_block_catches_it(attached):
    agent, weights = attached()
    with pytest.raises(KeyboardInterrupt), weights.updating():
        raise KeyboardInterrupt
    with weights.updating(), pytest.raises(KeyError), weights.updating():
        raise KeyError
    with weights.updating():
        pass
    assert agent.actions == ["begin", "abandon", "begin", "abandon", "begin", "end"]


def test_every_thread_waits_for_a_copy_longer_than_the_attach_timeout(attached):
    agent, weights = attached(timeout=0.5)
    agent.free.clear()
    inside, leave = threading.Barrier(3), threading.Event()

    def step():
        with weights.updating():
            inside.wait()
            leave.wait()

    threads = [threading.Thread(target=step, daemon=True) for _ in range(2)]
    for thread in threads:
        thread.start()
    threads[0].join(1)
    assert inside.n_waiting == 0
    agent.free.set()
    inside.wait(30)
    leave.set()
    for thread in threads:
        thread.join()
    assert agent.actions == ["begin", "end"]


@pytest.fixture
def interruptible():
    """Make SIGINT raise even in a background job, which starts with it ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("interruptible")
def test_an_interrupted_wait_does_not_answer_the_next(attached):
    agent, weights = attached()
    agent.free.clear()

    def interrupt():
        agent.heard.get()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Timer(0.2, interrupt).start()
    with pytest.raises(KeyboardInterrupt), weights.updating():
        pytest.fail("the block ran during a copy")
    threading.Timer(0.2, agent.free.set).start()
    with weights.updating():
        assert agent.actions == ["begin", "abandon", "begin"]


def test_warns_once_when_superseded(attached):
    agent, weights = attached()
    agent.superseded = True
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            with weights.updating():
                assert weights.superseded
    assert [(w.filename, "reach no later worker" in str(w.message)) for w in caught] == [(__file__, True)]


@pytest.mark.parametrize("when", ["before", "waiting", "inside"])
def test_outlives_the_agent(attached, when):
    agent, weights = attached()
    if when == "before":
        agent.die()
    if when == "waiting":
        agent.free.clear()
        threading.Timer(0.2, agent.die).start()
    steps = 0
    for _ in range(2):
        with weights.updating():
            if when == "inside" and not steps:
                agent.die()
            steps += 1
    agent.free.set()
    assert steps == 2


def test_closing_inside_a_block_still_ends_it(attached):
    agent, weights = attached()
    with weights.updating():
        weights.close()
    agent.thread.join(30)
    assert not agent.thread.is_alive() and agent.actions == ["begin", "end"]
    with pytest.raises(distattr.AttachError, match="closed"), weights.updating():
        pass


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_says_nothing_to_the_agent(attached):
    agent, weights = attached()
    with weights.updating():
        child = os.fork()
        if child:
            _, status = os.waitpid(child, 0)
    if not child:
        try:
            with pytest.raises(distattr.AttachError, match="forked process"), weights.updating():
                pass
            weights.close()
            os._exit(0)
        finally:
            os._exit(1)
    with weights.updating():
        pass
    assert status == 0 and agent.actions == ["begin", "end"] * 2
