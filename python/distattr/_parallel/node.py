"""The base of this package's autograd functions."""

from __future__ import annotations

from typing import Any

import torch


class Node(torch.autograd.Function):
    @classmethod
    def record(cls, *args: Any) -> Any:
        """Is `apply`, which PyTorch leaves without types."""
        return cls.apply(*args)  # type: ignore[no-untyped-call]
