"""Notices what a model does that torch.export drops without a word."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import CheckpointFunction

from .._errors import InvalidArgument


@dataclass
class Findings:
    #: What makes the graph compute something else, and what may.
    errors: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)

    def report(self) -> None:
        if self.errors:
            raise InvalidArgument(f"the model does not export faithfully: {self.errors[0]}")
        for text in dict.fromkeys(self.doubts):
            warnings.warn(text, stacklevel=2)


class _Tensors(TorchFunctionMode):
    def __init__(self, findings: Findings) -> None:
        super().__init__()
        self.findings = findings
        self._outside = _autocast_depth()
        # Whether autograd was last turned off inside an autocast region of the model's own.
        self._off_inside = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is torch.Tensor.data:
            if func.__name__ == "__get__":
                return args[0].detach()  # which, unlike .data, is part of the graph
            self.findings.errors.append("it assigns to a tensor's .data; use copy_ under torch.no_grad")
        elif func is torch.Tensor.register_hook:
            self.findings.doubts.append("the model registers a hook on a tensor, which torch.export drops: it will not run")
        elif func is torch._C._set_grad_enabled and torch.is_grad_enabled():
            self._off_inside = not args[0] and _autocast_depth() > self._outside
        result = func(*args, **(kwargs or {}))
        if self._off_inside and not torch.is_grad_enabled() and _would_be_differentiated(func, (args, kwargs), result):
            self.findings.errors.append("it has torch.no_grad inside torch.autocast, where export loses it; swap them, or use detach")
        return result


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _would_be_differentiated(func: Callable[..., Any], arguments: Any, result: Any) -> bool:
    computes = func is torch.Tensor.__setitem__ or any(
        isinstance(leaf, torch.Tensor) and leaf.is_floating_point() for leaf in pytree.tree_leaves(result)
    )
    reads = any(isinstance(leaf, torch.Tensor) and leaf.requires_grad for leaf in pytree.tree_leaves(arguments))
    return computes and reads and func is not torch.Tensor.detach


@contextlib.contextmanager
def watching(model: torch.nn.Module) -> Iterator[Findings]:
    """Yields what the model is seen to do while it is exported in this block."""
    findings, forward = Findings(), model.forward
    attributes = {
        f"{path}.{name}".lstrip("."): (value, value._version)
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, torch.Tensor)
    }

    def note_function(context: Any) -> None:
        """Sees each use of an autograd.Function, since that makes a context."""
        function = context._forward_cls
        if function is CheckpointFunction:
            findings.errors.append("it uses reentrant activation checkpointing; turn that off")
        elif torch.is_grad_enabled() and not function.__module__.startswith("torch."):
            findings.doubts.append(
                f"torch.export drops {function.__name__}.backward, and differentiates its forward instead; "
                "if those differ, make it a torch.library.custom_op"
            )

    @functools.wraps(forward)
    def watched(*args: Any, **kwargs: Any) -> Any:
        with _Tensors(findings), mock.patch.object(BackwardCFunction, "__init__", note_function):
            return forward(*args, **kwargs)

    with mock.patch.object(model, "forward", watched):
        yield findings
    for name, (value, version) in attributes.items():
        if value._version != version:
            findings.errors.append(f"it writes into its attribute {name!r}; make that a buffer")
