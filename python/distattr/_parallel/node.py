"""The base of this package's autograd functions."""

from __future__ import annotations

from typing import Any

import torch


class Node(torch.autograd.Function):
    @classmethod
    def record(cls, *args: Any) -> Any:
        """Is `apply`, which PyTorch leaves without types."""
        return cls.apply(*args)  # type: ignore[no-untyped-call]


def in_backward_pass() -> bool:
    """Whether autograd has called this code, as it does to compute a checkpointed function again."""
    return torch._C._current_graph_task_id() != -1
