"""The process groups of a plan, and agreement between all its ranks."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .. import _errors
from .._group import Group

T = TypeVar("T")

_worlds: weakref.WeakKeyDictionary[dist.ProcessGroup, World] = weakref.WeakKeyDictionary()


class World:
    """All ranks of the default process group. Modules share it, so that each group is made once."""

    def __init__(self, everyone: dist.ProcessGroup) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.device = Group(None).device
        # PyTorch owns the groups, so that destroy_process_group ends their threads.
        self._groups: weakref.WeakValueDictionary[Hashable, dist.ProcessGroup] = weakref.WeakValueDictionary()
        self._groups[tuple(range(self.size))] = self._groups["control"] = everyone
        if self.device.type != "cpu" and dist.is_gloo_available():
            # Agreeing through the host does not make it wait for the GPU.
            self._groups["control"] = dist.new_group(backend="gloo")
        self._made = {tuple(range(self.size))}
        self._control_device = Group(self.group("control")).device
        self._sending: list[tuple[dist.Work, torch.Tensor]] = []

    @staticmethod
    def current() -> World:
        if not (dist.is_available() and dist.is_initialized()):
            raise _errors.InvalidArgument("parallelize needs a process group: call torch.distributed.init_process_group first")
        assert dist.group.WORLD is not None
        if dist.group.WORLD not in _worlds:
            _worlds[dist.group.WORLD] = World(dist.group.WORLD)
        return _worlds[dist.group.WORLD]

    def gather(self, value: Any) -> list[Any]:
        """Returns every rank's value. They travel as JSON."""
        return Group(self.group("control")).gather(value)

    def largest(self, values: Sequence[int]) -> list[int]:
        """Returns the largest of all ranks' 32-bit values at each position."""
        tensor = torch.tensor(values, dtype=torch.int32, device=self._control_device)
        if self.size == 2:  # a swap takes one round, where a ring takes two
            theirs, sizes = torch.empty_like(tensor), [0 if rank == self.rank else len(values) for rank in range(2)]
            dist.all_to_all_single(theirs, tensor, sizes, sizes, self.group("control"))
            return torch.maximum(tensor, theirs).tolist()
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group("control"))
        return tensor.tolist()

    def together(self, work: Callable[[], T]) -> T:
        """Returns what `work` does here. If it fails anywhere, every rank raises the error of the first on which it did."""
        try:
            result = work()
        except Exception as error:
            self.largest([1])
            raise self.first_error(error) from error
        if self.largest([0])[0]:
            raise self.first_error(None)
        return result

    def first_error(self, own: Exception | None) -> _errors.Error:
        """Returns the first rank's error. Every rank calls this, once some rank is known to have one."""
        known = own if isinstance(own, _errors.Error) else _errors.Error(repr(own))
        reports = self.gather(own and [type(known).__name__, str(known), known.code, known.details])
        rank, (kind, message, *more) = next((rank, report) for rank, report in enumerate(reports) if report)
        everywhere = all(report == reports[rank] for report in reports)
        error: _errors.Error = getattr(_errors, kind)(message if everywhere else f"rank {rank}: {message}", *more)
        return error

    def open_groups(self, needed: Iterable[tuple[int, ...]], links: Iterable[tuple[int, int]]) -> None:
        """Makes the groups that any rank needs. PyTorch has every rank take part in making each, in one order."""
        for ranks in sorted({tuple(ranks) for listed in self.gather(sorted(set(needed))) for ranks in listed}):
            if ranks not in self._made:
                self._made.add(ranks)
                group = dist.new_group(list(ranks))
                if self.rank in ranks:
                    self._groups[ranks] = group
        pairs = {(min(link), max(link)) for listed in self.gather(sorted(set(links))) for link in listed}
        # NCCL runs the messages between two ranks in order, so each pass needs a group of its own for each way.
        for key in itertools.product(("forward", "backward"), (True, False)) if pairs else ():
            if key not in self._groups:
                self._groups[key] = dist.new_group()
            # Its first message between two ranks makes the sender wait for the receiver, which a later one must not.
            for low, high in sorted(pairs):
                word = torch.zeros(1, device=self.device)
                source, target = (low, high) if key[1] else (high, low)
                if self.rank == source:
                    dist.send(word, target, self._groups[key])
                elif self.rank == target:
                    dist.recv(word, source, self._groups[key])

    def group(self, key: Hashable) -> dist.ProcessGroup:
        """Returns the group of some ranks, or "control"."""
        return self._groups[key]

    def link(self, source: int, target: int, direction: str) -> dist.ProcessGroup:
        """Returns the group for one rank's messages to another, in the pass "forward" or "backward"."""
        return self._groups[direction, source < target]

    def send(self, tensor: torch.Tensor, peer: int, direction: str) -> None:
        """Starts a send. Nothing waits for it until `flush`, since the peer may first need something else of this rank."""
        work = dist.isend(tensor, peer, self.link(self.rank, peer, direction))
        assert work is not None
        self._sending = [(earlier, data) for earlier, data in self._sending if not earlier.is_completed()]
        self._sending.append((work, tensor))

    def flush(self) -> None:
        """Waits for every send."""
        sending, self._sending = self._sending, []
        for work, _ in sending:
            work.wait()
