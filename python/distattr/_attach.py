"""A worker's side of the agent's socket. docs/agent.md describes the protocol."""

from __future__ import annotations

import array
import contextlib
import ctypes
import hashlib
import json
import os
import re
import socket
import struct
import time
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from . import _memory, _placements
from ._connection import Connection, frame, private_socket
from ._errors import AttachError, LayoutError
from ._views import RankView, TensorView, by_any_name, rank_view_from

if TYPE_CHECKING:
    import torch
    from torch.distributed.checkpoint.storage import StorageReader
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

_FILES_PER_MESSAGE = 250
_LONGEST_ADDRESS = 107


class _Hold:
    """The mapped regions and the connection. Both go when nothing refers to this any more."""

    def __init__(self, attached: socket.socket, answer: Mapping[str, Any], fds: list[int]) -> None:
        with contextlib.ExitStack() as undo:
            self.connection = Connection(attached, listens=answer.get("weights") is not None)
            undo.callback(self.connection.close)
            self.gpu = None if answer["host"] else _memory.Gpu(answer["deviceUuid"], undo)
            self.regions: list[range] = []
            remaining = iter(fds)
            for sizes in answer["variablePieces"], answer["graphPieces"]:
                pieces, base = [(next(remaining), int(size)) for size in sizes], 0
                if pieces and self.gpu:
                    base = self.gpu.map(pieces, int(answer["granularity"]), undo)
                elif pieces:
                    base = _memory.map_host(pieces, undo)
                self.regions.append(range(base, base + sum(size for _, size in pieces)))
            # At exit the kernel does it, after the last use of any tensor.
            weakref.finalize(self, _release, undo.pop_all(), self.connection, self.gpu).atexit = False  # type: ignore[misc]

    def wrap(self, region: int, offset: int, size: int, dtype: torch.dtype) -> torch.Tensor:
        """Returns a flat tensor with a storage of its own, which keeps this alive."""
        import torch

        span = self.regions[region]
        device = torch.device("cuda", self.gpu.ordinal) if self.gpu else torch.device("cpu")
        if size == 0:
            return torch.empty(0, dtype=dtype, device=device)
        if offset + size > len(span):
            raise AttachError(f"the agent puts {size} bytes at offset {offset} of a region of {len(span)}")
        if self.gpu and self.connection.inherited:
            raise AttachError("CUDA does not survive a fork; start this process with the spawn method, and call attach in it")
        if self.gpu:
            return torch.as_tensor(_DeviceBytes(self, span.start + offset, size), device=device).view(dtype)
        buffer: Any = (ctypes.c_char * len(span)).from_address(span.start)
        buffer.hold = self
        return torch.frombuffer(buffer, dtype=dtype, count=size // dtype.itemsize, offset=offset)


def _release(undo: contextlib.ExitStack, connection: Connection, gpu: _memory.Gpu | None) -> None:
    # A forked child has none of its parent's GPU mappings, and may not call the driver.
    if not (gpu and connection.inherited):
        undo.close()


class _DeviceBytes:
    """Offers device memory as bytes, since the interface has no name for bfloat16 or float8."""

    def __init__(self, hold: _Hold, address: int, size: int) -> None:
        self.hold = hold
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}


class Attachment(Mapping[str, "torch.Tensor"]):
    """One rank's shards, as tensors over the agent's own memory.

    A tied weight is there under each of its names. The agent keeps the version
    in place until this is closed or dropped and the last tensor taken from it
    is gone. Writes go to the agent's memory, so the next worker sees them;
    make them inside `updating`. A forked child does not hold the version.
    """

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, hold: _Hold, answer: Mapping[str, Any]) -> None:
        #: Each tensor's shard, shape and place.
        self.view: RankView = rank_view_from(answer)
        self.version: int = self.view.version
        #: "cpu", or a GPU as this process numbers it, such as "cuda:0".
        self.device: str = f"cuda:{hold.gpu.ordinal}" if hold.gpu else "cpu"
        #: Where the variable region lies in this process.
        self.addresses: range = hold.regions[0]
        #: The id of the version's commit. It differs where a version number has been used again.
        self.commit: str = answer.get("commit", "")
        weights = answer.get("weights") or {}
        #: The id of this state of the weights. Ranks with the same id hold parts of one model.
        self.state: str = weights.get("id", "")
        #: The fingerprint of the checkpoint that the weights started from; empty if they started from zeros.
        self.checkpoint: str = weights.get("checkpoint", "")
        #: The tensors that held zeros on attaching, because the agent had nothing to fill them from.
        self.unfilled: tuple[str, ...] = tuple(answer.get("unfilled", ()))
        #: Whether an earlier worker had left an update of this memory unfinished.
        self.torn: bool = answer.get("torn", False)
        self._connection = hold.connection
        self._warned = False
        self._hold: _Hold | None = hold
        self._views = by_any_name(self.view)
        self._meshes = {name: answer["meshes"][i] for name, i in zip(self.view.tensors, answer["tensorMeshes"], strict=True)}
        self._graph_bytes = min(int(answer["view"]["graphRegionBytes"]), len(hold.regions[1]))
        self._tensors: dict[str, torch.Tensor] = {}

    def __len__(self) -> int:
        return len(self._views)

    def __iter__(self) -> Iterator[str]:
        return iter(self._views)

    def __contains__(self, name: object) -> bool:
        return name in self._views

    def __getitem__(self, name: str) -> torch.Tensor:
        view = self._views[name]
        if view.name not in self._tensors:
            self._tensors[view.name] = self._tensor(view)
        return self._tensors[view.name]

    def _held(self) -> _Hold:
        if self._hold is None:
            raise AttachError("the attachment is closed")
        return self._hold

    def _tensor(self, view: TensorView) -> torch.Tensor:
        import torch

        dtype = _placements.torch_dtype(view.dtype)
        if dtype is None:
            return self._held().wrap(0, view.offset, view.nbytes, torch.uint8)
        flat = self._held().wrap(0, view.offset, view.nbytes, dtype)
        if not (order := view.stored_dims):
            return flat.view(view.local_shape)
        return flat.view([view.local_shape[dim] for dim in order]).permute([order.index(dim) for dim in range(len(order))])

    def graph_region(self) -> torch.Tensor:
        """Returns the graph region as bytes. It is empty unless the agent runs with `--regions all`."""
        import torch

        return self._held().wrap(1, 0, self._graph_bytes, torch.uint8)

    def dtensors(self, mesh: DeviceMesh, names: Iterable[str] | None = None) -> dict[str, DTensor]:
        """Returns the named tensors, or all but the constants, as DTensors on `mesh`, with no copy.

        Axes match the mesh's dims by name. Raises LayoutError if no placements
        mean exactly the plan's sharding.
        """
        if mesh.device_type != self.device.partition(":")[0]:
            raise LayoutError(f"the mesh is of {mesh.device_type} devices, but the weights are on {self.device}")
        if names is None:
            names = [name for name, view in self._views.items() if view.role != "constant"]
        views = {name: self._views[name] for name in names}
        made = {v.name: _placements.to_dtensor(self[v.name], v, self._meshes[v.name], mesh) for v in views.values()}
        return {name: made[view.name] for name, view in views.items()}

    @property
    def superseded(self) -> bool:
        """Whether `updating` last found that the job has moved on. Writes then reach no later worker."""
        return self._connection.superseded

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Brackets a write, such as an optimiser's step, so that no new version and no save sees a part of it.

        Entering waits for any copy that is being made, and leaving waits for the
        GPU. Every rank that writes should enter once for each step; nested blocks
        count as one. After an exception the agent counts the memory as torn, and
        copies nothing from it until a later update has finished. If the agent is
        gone, the block just runs.
        """
        hold = self._held()
        with hold.connection.update():
            yield
            if hold.gpu and not hold.connection.inherited:
                hold.gpu.synchronize()
        if self.superseded and not self._warned:
            self._warned = True
            message = f"the job has moved on from this copy of version {self.version}, so writes to it reach no later worker; attach again"
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    def load(
        self,
        checkpoint: str | os.PathLike[str] | StorageReader,
        *,
        prefix: str = "",
        optimizer: str | None = None,
        rename: Mapping[str, str | None] | None = None,
        cast: bool = False,
    ) -> list[str]:
        """Fills this rank's shards from a PyTorch distributed checkpoint of any layout, as one update.

        `checkpoint` is its folder, or a reader. A tensor's key is `prefix` and any
        of its names. `optimizer` is the prefix of torch.optim's state, such as
        "optim.state."; without it, moments that the checkpoint lacks are zeroed. A
        master copy that it lacks starts as the weight. `rename` gives single
        tensors a whole key, or None to leave them alone. `cast` allows another dtype.

        Returns the tensors that the checkpoint did not fill. Raises LayoutError,
        before writing anything, if a parameter is missing or does not match. No
        process group is needed.
        """
        from . import _checkpoint

        load = _checkpoint.Load(self, checkpoint, _checkpoint.Keys(prefix, optimizer, rename or {}), cast)
        with self.updating():
            load.run()
        return load.missing

    def close(self) -> None:
        """Lets go of the memory, as soon as no tensor refers to it."""
        self._hold, self._tensors = None, {}

    def __enter__(self) -> Attachment:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def attach(
    name: str,
    rank: int,
    *,
    version: int = 0,
    after: int = 0,
    timeout: float | None = 600,
    socket_dir: str | os.PathLike[str] | None = None,
) -> Attachment:
    """Maps a rank's memory from the agent on this machine. It needs no server.

    It takes the agent's current version, or exactly `version`, or the first
    one above `after`. It waits up to `timeout` seconds for the agent to start
    and to have that version whole, and then raises AttachError with the reason.
    It warns if an earlier worker left an update unfinished.
    """
    weights = _wait_for(name, rank, {"version": version, "afterVersion": after}, timeout, socket_dir)
    if weights.torn:
        message = f"rank {rank} of {name!r} may hold half a step: an earlier worker never finished an update; load a checkpoint"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return weights


def _wait_for(
    name: str, rank: int, request: Mapping[str, int], timeout: float | None, socket_dir: str | os.PathLike[str] | None
) -> Attachment:
    folder = os.fspath(socket_dir or os.environ.get("DISTATTR_SOCKET_DIR") or f"/tmp/distattr-{os.geteuid()}")
    short = re.fullmatch(r"[A-Za-z0-9._-]{1,48}", name)
    file = f"{name if short else '+' + hashlib.sha256(name.encode()).hexdigest()[:32]}.{rank}.sock"
    deadline = None if timeout is None else time.monotonic() + timeout
    while True:
        session = _Session(deadline, f"no agent serves it in {folder}")
        try:
            session.connect(folder, file)
            return session.ask(request)
        except (FileNotFoundError, ConnectionError, BlockingIOError, TimeoutError):
            if deadline is not None and time.monotonic() >= deadline:
                raise AttachError(f"rank {rank} of {name!r}, after {timeout} seconds: {session.waiting}") from None
        except (OSError, AttachError) as e:
            raise AttachError(f"rank {rank} of {name!r}: {e}") from e
        finally:
            session.close()
        time.sleep(0.05)


class _Session:
    """One attempt to attach."""

    def __init__(self, deadline: float | None, waiting: str) -> None:
        self.waiting, self._deadline = waiting, deadline
        self._socket = private_socket(lambda: socket.socket(socket.AF_UNIX))
        self._fds: list[int] = []

    def close(self) -> None:
        self._socket.close()
        while self._fds:
            os.close(self._fds.pop())

    def _timed(self) -> socket.socket:
        # An agent that is ready gets a moment to answer, however short the timeout.
        self._socket.settimeout(None if self._deadline is None else max(self._deadline - time.monotonic(), 0.25))
        return self._socket

    def connect(self, folder: str, file: str) -> None:
        path = os.path.join(folder, file)
        if len(os.fsencode(path)) <= _LONGEST_ADDRESS:
            self._timed().connect(path)
        else:
            fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            try:
                self._timed().connect(f"/proc/self/fd/{fd}/{file}")
            finally:
                os.close(fd)
        _, uid, _ = struct.unpack("iII", self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if uid != os.geteuid():
            raise AttachError(f"an agent and its workers must be one user, not {uid} and {os.geteuid()}")
        self.waiting = "the agent has not answered"

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := self._timed().recv_into(rest)):
                raise ConnectionResetError
            rest = rest[count:]
        return data

    def _receive_files(self, count: int) -> None:
        while len(self._fds) < count:
            _, messages, flags, _ = self._timed().recvmsg(1, socket.CMSG_SPACE(4 * _FILES_PER_MESSAGE), socket.MSG_CMSG_CLOEXEC)
            for _, _, data in messages:
                self._fds += array.array("i", data[: len(data) // 4 * 4])
            if flags & socket.MSG_CTRUNC:
                raise AttachError(f"only {len(self._fds)} of {count} descriptors arrived; raise the limit on open files")
            if not messages:
                raise ConnectionResetError

    def ask(self, request: Mapping[str, int]) -> Attachment:
        self._timed().sendall(frame(request))
        while (answer := json.loads(self._read(int.from_bytes(self._read(4), "little"))))["waiting"]:
            self.waiting = answer["waiting"]
        if answer["error"]:
            raise AttachError(answer["error"])
        self._receive_files(len(answer["variablePieces"]) + len(answer["graphPieces"]))
        return Attachment(_Hold(self._socket, answer, self._fds), answer)
