"""Maps an agent's files end to end, in host memory or on a GPU."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import uuid
from collections.abc import Iterator, Sequence
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from ._errors import AttachError

#: A descriptor and the size of what it stands for.
Piece = tuple[int, int]

_MAP_FIXED = 0x10
_POSIX_FD, _DEVICE, _READ_WRITE = 1, 1, 3
_COMPUTE_MODE, _EXCLUSIVE_PROCESS = 20, 3


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, ctypes.c_long]
    libc.munmap.argtypes = [c_void_p, c_size_t]
    return libc


def map_host(pieces: Sequence[Piece], undo: contextlib.ExitStack) -> int:
    """Returns the address of the pieces, and adds their unmapping to `undo`."""

    def place(at: int, size: int, protection: int, flags: int, fd: int) -> int:
        address: int = _libc().mmap(at, size, protection, flags, fd, 0)
        if address == -1:
            raise AttachError(f"cannot map {size} bytes: {os.strerror(ctypes.get_errno())}")
        return address

    total = sum(size for _, size in pieces)
    at = base = place(0, total, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
    undo.callback(_libc().munmap, base, total)
    for fd, size in pieces:
        place(at, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED, fd)
        at += size
    return base


class Gpu:
    """A GPU's primary context, which is also PyTorch's. `undo` releases it."""

    def __init__(self, name: str, undo: contextlib.ExitStack) -> None:
        try:
            self._driver = ctypes.CDLL("libcuda.so.1")
        except OSError as e:
            raise AttachError(f"the rank is on {name}, but the NVIDIA driver cannot be loaded: {e}") from e
        self.call("cuInit", 0)
        count, device, raw = c_int(), c_int(), ctypes.create_string_buffer(16)
        self.call("cuDeviceGetCount", byref(count))
        for ordinal in range(count.value):
            self.call("cuDeviceGet", byref(device), ordinal)
            self.call("cuDeviceGetUuid_v2", raw, device)
            if name == f"GPU-{uuid.UUID(bytes=raw.raw)}":
                break
        else:
            raise AttachError(f"the rank is on {name}, which CUDA_VISIBLE_DEVICES hides from this process")
        self.ordinal, self._context = ordinal, c_void_p()
        self._retain(name, device)
        undo.callback(self.call, "cuDevicePrimaryCtxRelease_v2", device)

    def _retain(self, name: str, device: c_int) -> None:
        try:
            self.call("cuDevicePrimaryCtxRetain", byref(self._context), device)
        except AttachError as e:
            # The mode alone is no reason to refuse, since the Multi-Process Service shares such a GPU.
            mode = c_int()
            self._driver.cuDeviceGetAttribute(byref(mode), _COMPUTE_MODE, device)
            if mode.value != _EXCLUSIVE_PROCESS:
                raise
            raise AttachError(
                f"{name} is in exclusive-process compute mode, so the agent and a worker cannot both use it ({e}); "
                "run `nvidia-smi --compute-mode=DEFAULT`, or start NVIDIA's Multi-Process Service"
            ) from e

    def call(self, symbol: str, *args: Any) -> None:
        if result := getattr(self._driver, symbol)(*args):
            raise AttachError(f"{symbol} failed with CUDA error {result}")

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes the context current, and then gives the thread its own back."""
        before = c_void_p()
        self.call("cuCtxGetCurrent", byref(before))
        self.call("cuCtxSetCurrent", self._context)
        try:
            yield
        finally:
            self.call("cuCtxSetCurrent", before)

    def map(self, pieces: Sequence[Piece], granularity: int, undo: contextlib.ExitStack) -> int:
        """Is `map_host` for this GPU."""
        base, total, none = c_uint64(), c_size_t(sum(size for _, size in pieces)), c_uint64(0)
        with self.current():
            self.call("cuMemAddressReserve", byref(base), total, c_size_t(granularity), none, none)
            undo.callback(self._in_context, "cuMemAddressFree", base, total)
            at = base.value
            for fd, size in pieces:
                handle = c_uint64()
                self.call("cuMemImportFromShareableHandle", byref(handle), c_void_p(fd), _POSIX_FD)
                undo.callback(self._in_context, "cuMemRelease", handle)
                self.call("cuMemMap", c_uint64(at), c_size_t(size), none, handle, none)
                undo.callback(self._in_context, "cuMemUnmap", c_uint64(at), c_size_t(size))
                at += size
            self.call("cuMemSetAccess", base, total, (c_int * 3)(_DEVICE, self.ordinal, _READ_WRITE), c_size_t(1))
        # Unmapping does not wait for the kernels that still use the memory.
        undo.callback(self.synchronize)
        return base.value

    def synchronize(self) -> None:
        """Waits for the work that this process has queued on the GPU, in any stream."""
        self._in_context("cuCtxSynchronize")

    def _in_context(self, symbol: str, *args: Any) -> None:
        with self.current():
            self.call(symbol, *args)
