"""Takes the place of the tensors that autograd saves, for those that the backward pass makes again."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from .._errors import InvalidArgument


class Kept:
    """A tensor without its history. Autograd checks its own saved tensors for writes, but not those that a hook packs."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor.detach()
        self._version = None if tensor.is_inference() else tensor._version

    def get(self) -> torch.Tensor:
        if self._version is not None and self._tensor._version != self._version:
            raise InvalidArgument(f"a tensor of shape {list(self._tensor.shape)}, which the backward pass needs, was overwritten in place")
        return self._tensor


def before_backward(outputs: Iterable[Any], action: Callable[[], object]) -> None:
    """Has the backward pass call `action` once, when it first reaches any of some outputs.

    Ranks then communicate at the same point, whatever each of them happens to have saved.
    """
    waiting = [action]

    def hook(_: Any) -> None:
        if waiting:
            waiting.pop()()

    for output in outputs:
        if isinstance(output, torch.Tensor) and output.grad_fn:
            output.grad_fn.register_prehook(hook)
