"""Runs a stage's microbatches on PyTorch's 1F1B schedule.

PyTorch's stages pass tensors only to their neighbours, and a plan may send one to any later
stage. So the rank's program sends its own, and the stages pass an empty tensor, whose
gradient starts each backward pass.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from .code import around_compiled, uncompiled
from .node import Node
from .world import World

#: Runs a microbatch, and returns the tensors from which its backward pass starts. Each gets a gradient of ones.
Microbatch = Callable[[int], Sequence[torch.Tensor]]


class _Roots(Node):
    @staticmethod
    def forward(ctx: Any, token: torch.Tensor, *roots: torch.Tensor) -> torch.Tensor:
        ctx.ones = [torch.ones_like(root) for root in roots]
        return token.new_empty((1, 0))

    @staticmethod
    def backward(ctx: Any, token: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return token, *ctx.ones


@uncompiled
def _join(token: torch.Tensor, roots: Sequence[torch.Tensor]) -> torch.Tensor:
    joined: torch.Tensor = _Roots.record(token if token.requires_grad else token.detach().requires_grad_(), *roots)
    return joined


class _Stage(torch.nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.count, self.started = count, 0
        self.microbatch: Microbatch | None = None

    @around_compiled
    def forward(self, token: torch.Tensor) -> torch.Tensor:
        assert self.microbatch
        index, self.started = self.started, self.started + 1
        return _join(token, self.microbatch(index) if index < self.count else ())


class Schedule:
    def __init__(self, world: World, stages: Sequence[int], count: int, device: torch.device) -> None:
        """`stages` holds this rank's counterpart in each, and `count` the number of microbatches."""
        self._module = _Stage(count)
        # PyTorch wants a microbatch for each stage, so the last may be idle.
        self._tokens = torch.empty((max(count, len(stages)), 0), device=device)
        token, ranks = self._tokens[:1], tuple(sorted(stages))
        stage = PipelineStage(self._module, stages.index(world.rank), len(stages), device, token, token, world.group(ranks))
        stage.stage_index_to_group_rank = {index: ranks.index(rank) for index, rank in enumerate(stages)}
        self._schedule = Schedule1F1B(stage, len(self._tokens), loss_fn=uncompiled(lambda token, _: token.sum()))
        self._is_first = stage.is_first

    @around_compiled
    def run(self, microbatch: Microbatch) -> None:
        """Runs each microbatch forwards and backwards."""
        self._module.microbatch, self._module.started = microbatch, 0
        try:
            self._schedule.step(*[self._tokens] * self._is_first, target=self._tokens)
        finally:
            self._module.microbatch = None
