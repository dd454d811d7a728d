"""Agreement within a process group, so that all of its ranks fail or none does."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from . import _errors

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup

T = TypeVar("T")


class Group:
    """A process group, or this process alone if torch.distributed is not initialised."""

    def __init__(self, handle: ProcessGroup | None) -> None:
        import torch
        import torch.distributed as dist

        self.handle = handle
        self.device = torch.device("cpu")
        self.rank, self.size, self.global_rank = 0, 1, 0
        if dist.is_available() and dist.is_initialized():
            if dist.get_rank(handle) < 0:
                raise ValueError("this process is not in the group")
            self.handle = handle or dist.group.WORLD
            assert self.handle is not None
            self.rank, self.size, self.global_rank = self.handle.rank(), self.handle.size(), dist.get_rank()
            # get_backend says only "undefined" for a group that was made with no back end named.
            self.device = _device_for(dist.get_backend_config(handle))

    def largest(self, values: Sequence[int]) -> list[int]:
        """Returns the largest of all ranks' values at each position."""
        import torch
        import torch.distributed as dist

        if self.size == 1 or not values:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.int64, device=self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.handle)
        return tensor.tolist()

    def gather(self, value: Any) -> list[Any]:
        """Returns every rank's value. They travel as JSON."""
        import torch
        import torch.distributed as dist

        data = json.dumps(value).encode()
        if self.size == 1:
            return [json.loads(data)]
        padded = bytearray(data.ljust(self.largest([len(data)])[0]))
        mine = torch.frombuffer(padded, dtype=torch.uint8).to(self.device)
        parts = [torch.empty_like(mine) for _ in range(self.size)]
        dist.all_gather(parts, mine, self.handle)
        return [json.loads(bytes_of(part)) for part in parts]

    def together(self, work: Callable[[], T]) -> T:
        """Returns what `work` does here, unless it fails on any rank: then it raises on every rank."""
        try:
            result = work()
        except Exception as e:
            kind, code, details = (type(e).__name__, e.code, e.details) if isinstance(e, _errors.Error) else ("Error", "", {})
            self.largest([1])
            self.gather([kind, f"rank {self.global_rank}: {e if isinstance(e, _errors.Error) else repr(e)}", code, details])
            raise
        if self.largest([0])[0]:
            kind, *fields = next(filter(None, self.gather(None)))
            raise getattr(_errors, kind, _errors.Error)(*fields)
        return result


def _device_for(config: str) -> torch.device:
    """Returns where a group's messages must lie, given its back ends as in "cpu:gloo,cuda:nccl"."""
    import torch

    backends = dict(entry.partition(":")[::2] for entry in config.split(","))
    if "nccl" in backends.get("cuda", "") and torch.cuda.is_available():
        kind = "cuda"
    elif "cpu" in backends:
        return torch.device("cpu")
    else:
        kind = next(iter(backends))
    return torch.device(kind, torch.get_device_module(kind).current_device())


def bytes_of(tensor: torch.Tensor) -> bytearray:
    """Returns a copy of a tensor's elements, without NumPy."""
    import torch

    data = bytearray(tensor.numel() * tensor.element_size())
    if data:
        torch.frombuffer(data, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)
    return data
