"""The socket to an agent. While it is open, the agent keeps the attached version in place."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import struct
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ._errors import AttachError

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
# Held across a fork, so that no child gets a socket that is not yet listed.
_listing = threading.RLock()


def _close_inherited() -> None:
    for inherited in list(_sockets):
        inherited.close()
    _listing.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_listing.acquire, after_in_parent=_listing.release, after_in_child=_close_inherited)


def private_socket(make: Callable[[], socket.socket]) -> socket.socket:
    """Returns the socket that `make` does, which a forked child will close at once."""
    with _listing:
        made = make()
        _sockets.add(made)
    return made


def frame(message: Mapping[str, Any]) -> bytes:
    """Returns a message as JSON, after its length in four little-endian bytes."""
    body = json.dumps(message).encode()
    return struct.pack("<I", len(body)) + body


class Connection:
    """Brackets an attachment's writes. Updates that overlap, in one thread or several, count as one."""

    def __init__(self, attached: socket.socket, *, listens: bool) -> None:
        """Keeps a copy of the socket. `listens` is false for an agent that knows nothing of updates."""
        self._socket = private_socket(attached.dup)
        self._socket.settimeout(None)
        self._owner = os.getpid()
        self._listens = listens
        #: Whether the agent's last answer said that the job has moved on to other memory.
        self.superseded = False
        self._lock = threading.Lock()
        self._open = 0
        self._failed = False
        # A signal can interrupt the wait for an answer, which the next wait must then skip.
        self._unanswered = 0
        self._received = bytearray()

    @property
    def inherited(self) -> bool:
        """Whether this process is a fork of the one that attached."""
        return os.getpid() != self._owner

    def close(self) -> None:
        if not self.inherited:
            # This also ends the copies in children that a C library forked, unknown to Python.
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    @contextlib.contextmanager
    def update(self) -> Iterator[None]:
        """Waits until the agent is making no copy, and keeps it from making one during the block."""
        if self.inherited:
            raise AttachError("a forked process cannot update through its parent's attachment; call attach in this process")
        self._enter()
        finished = False
        try:
            yield
            finished = True
        finally:
            # A child that was forked inside the block has no say in how it ends.
            if not self.inherited:
                self._leave(finished)

    def _enter(self) -> None:
        with self._lock:
            if self._open == 0:
                self._failed = False
                self._begin()
            self._open += 1

    def _begin(self) -> None:
        self._send("begin")
        try:
            self._wait()
        except BaseException:
            # Nothing was written, but "end" would vouch for memory that was torn before.
            self._send("abandon")
            raise

    def _leave(self, finished: bool) -> None:
        with self._lock:
            self._open -= 1
            self._failed = self._failed or not finished
            if self._open == 0:
                self._send("abandon" if self._failed else "end")
                self._wait()

    def _send(self, action: str) -> None:
        if not self._listens:
            return
        self._unanswered += 1
        try:
            self._socket.sendall(frame({"action": action}), socket.MSG_NOSIGNAL)
        except ConnectionError:
            self._listens = False

    def _wait(self) -> None:
        """Reads the answers that are due. Workers outlive their agent, so a broken connection is no error."""
        try:
            while self._listens and self._unanswered:
                self.superseded = bool(self._answer().get("superseded"))
                self._unanswered -= 1
        except ConnectionError:
            self._listens = False

    def _answer(self) -> Any:
        self._fill(4)
        end = 4 + int.from_bytes(self._received[:4], "little")
        self._fill(end)
        answer = json.loads(self._received[4:end])
        del self._received[:end]
        return answer

    def _fill(self, size: int) -> None:
        while len(self._received) < size:
            data = self._socket.recv(4096)
            if not data:
                raise ConnectionResetError
            self._received += data
