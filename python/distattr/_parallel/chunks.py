"""Keeps the backward passes of a microbatch's chunks apart, although values pass from one to the next."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .code import Values
from .node import Node


class ChunkEnd:
    """Where the backward pass of one chunk of a microbatch starts."""

    def __init__(self, roots: Sequence[torch.Tensor]) -> None:
        """Each of `roots` gets a gradient of ones."""
        self._tensors = list(roots)
        self._gradients: list[torch.Tensor | None] = [torch.ones_like(root) for root in roots]

    def hand_on(self, values: Values, anchor: torch.Tensor) -> None:
        """Cuts the values off from their history, for the rank's next chunk. That leaves their gradients here."""
        for key, value in values.items():
            if isinstance(value, torch.Tensor) and value.requires_grad:
                values[key] = _HandedOn.record(self._gradients, len(self._gradients), [value], anchor)
                self._tensors.append(value)
                self._gradients.append(None)

    def backward(self) -> None:
        reached = [(tensor, gradient) for tensor, gradient in zip(self._tensors, self._gradients, strict=True) if gradient is not None]
        self._tensors.clear()
        self._gradients.clear()
        if reached:
            torch.autograd.backward([tensor for tensor, _ in reached], [gradient for _, gradient in reached])


class _HandedOn(Node):
    @staticmethod
    def forward(ctx: Any, gradients: list[torch.Tensor | None], index: int, value: list[torch.Tensor], anchor: torch.Tensor) -> Any:
        ctx.gradients, ctx.index = gradients, index
        ctx.set_materialize_grads(False)
        return value[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[None, ...]:
        ctx.gradients[ctx.index] = gradient
        return None, None, None, None
