"""Runs a stage's microbatches on one of PyTorch's pipelining schedules.

PyTorch's stages pass tensors only to their neighbours, and a plan may send one to any later
stage. So the rank's program sends its own, and the stages pass an empty tensor, whose
gradient starts each backward pass.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe, ScheduleInterleaved1F1B, ScheduleLoopedBFS

from .code import around_compiled, uncompiled
from .node import Node
from .pieces import Message
from .program import RankProgram
from .world import World


class Batch(Protocol):
    def forward(self, microbatch: int, chunk: int) -> None: ...

    def backward(self, microbatch: int, chunk: int) -> None: ...


class Pass(NamedTuple):
    microbatch: int
    chunk: int
    is_backward: bool


def _with_idle(program: Message) -> int:
    """Returns the number of microbatches, with the idle ones that fill up the last round."""
    count: int = program["microbatches"]
    size: int = program["schedule"]["roundSize"]
    return count + -count % size


def passes(program: Message) -> Iterator[Pass]:
    """Yields a rank's passes, in the order that its program states."""
    chunks, size, warmup = (int(program["schedule"][key]) for key in ("chunks", "roundSize", "warmup"))
    forward = [(first + k, chunk) for first in range(0, _with_idle(program), size) for chunk in range(chunks) for k in range(size)]
    for k in range(len(forward) + warmup):
        both = [Pass(*forward[k], False)] if k < len(forward) else []
        if k >= warmup:
            microbatch, chunk = forward[k - warmup]
            both.append(Pass(microbatch, chunks - 1 - chunk, True))
        yield from (each for each in both if each.microbatch < program["microbatches"])


class _Backward(Node):
    @staticmethod
    def forward(ctx: Any, backward: Callable[[], None], token: torch.Tensor) -> torch.Tensor:
        ctx.run = backward
        return token.new_empty((1, 0))

    @staticmethod
    def backward(ctx: Any, token: torch.Tensor) -> tuple[None, torch.Tensor]:
        run, ctx.run = ctx.run, None
        run()
        return None, token


@uncompiled
def _join(token: torch.Tensor, backward: Callable[[], None]) -> torch.Tensor:
    joined: torch.Tensor = _Backward.record(backward, token if token.requires_grad else token.detach().requires_grad_())
    return joined


class _Chunk(torch.nn.Module):
    def __init__(self, chunk: int, count: int) -> None:
        super().__init__()
        self.chunk, self.count, self.started = chunk, count, 0
        self.batch: Batch | None = None

    @around_compiled
    def forward(self, token: torch.Tensor) -> torch.Tensor:
        assert self.batch
        index, self.started = self.started, self.started + 1
        if index >= self.count:
            return _join(token, lambda: None)
        self.batch.forward(index, self.chunk)
        return _join(token, functools.partial(self.batch.backward, index, self.chunk))


class Schedule:
    def __init__(self, world: World, program: RankProgram) -> None:
        message, stages, device = program.message, program.stages, program.device
        self._chunks = [_Chunk(chunk, message["microbatches"]) for chunk in range(message["schedule"]["chunks"])]
        # PyTorch wants a microbatch for each stage, unless those have chunks.
        count = _with_idle(message) if len(self._chunks) > 1 else max(message["microbatches"], len(stages))
        self._tokens = torch.empty((count, 0), device=device)
        token, ranks, own = self._tokens[:1], tuple(sorted(stages)), stages.index(world.rank)
        total = len(stages) * len(self._chunks)
        parts = [PipelineStage(c, own + c.chunk * len(stages), total, device, token, token, world.group(ranks)) for c in self._chunks]
        # A schedule takes a stage's rank in the group for its place in the pipeline, but a group's ranks always ascend.
        for part in parts:
            part.group_rank = own
        is_gpipe, loss = message["spec"]["pipeline"]["schedule"].lower() == "gpipe", uncompiled(lambda token, _: token.sum())
        self._schedule: Any
        if len(parts) > 1:
            self._schedule = (ScheduleLoopedBFS if is_gpipe else ScheduleInterleaved1F1B)(list(parts), count, loss_fn=loss)
        else:
            self._schedule = (ScheduleGPipe if is_gpipe else Schedule1F1B)(parts[0], count, loss_fn=loss)
        for part in parts:
            part.group_rank = ranks.index(world.rank)
            part.stage_index_to_group_rank = {index: ranks.index(stages[index % len(stages)]) for index in range(total)}
        self._is_first = own == 0

    @around_compiled
    def run(self, batch: Batch) -> None:
        """Runs each microbatch forwards and backwards."""
        for chunk in self._chunks:
            chunk.batch, chunk.started = batch, 0
        try:
            self._schedule.step(*[self._tokens] * self._is_first, target=self._tokens)
        finally:
            for chunk in self._chunks:
                chunk.batch = None
