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

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is torch.Tensor.data:
            if func.__name__ == "__get__":
                return args[0].detach()  # which, unlike .data, is part of the graph
            self.findings.errors.append("it assigns to a tensor's .data; use copy_ under torch.no_grad")
        elif func is torch.Tensor.register_hook:
            self.findings.doubts.append("the model registers a hook on a tensor, which torch.export drops: it will not run")
        return func(*args, **(kwargs or {}))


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
