"""Runs a section of the program so that it keeps only its inputs, and runs it again before its backward pass.

Autograd's graph is that of the first run. The second only supplies the tensors which that would have saved.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils import _pytree as pytree

from .._errors import LayoutError
from . import code
from .code import Call, uncompiled
from .moves import Frame
from .saved import Kept, before_backward


@dataclass(frozen=True)
class Section:
    module: str
    #: The values that are overwritten by the time that it runs again.
    copied: Collection[Hashable]
    device: torch.device

    def wrap(self, calls: Sequence[Call], reads: Sequence[Hashable], writes: Sequence[Hashable]) -> Call:
        # A compiled run would save other tensors than the second, which nothing compiles.
        @uncompiled
        def call(*args: Any) -> tuple[Any, ...]:
            values = dict(zip(reads, args, strict=True))
            if not torch.is_grad_enabled():
                code.run(calls, values)
                return tuple(map(values.__getitem__, writes))
            run = _Run(self, calls, values)
            with saved_tensors_hooks(run.pack, _Slot.get):
                code.run(calls, values)
            outputs = tuple(map(values.__getitem__, writes))
            before_backward(outputs, run.again)
            return outputs

        return Call(call, reads, writes)


class _Input(Kept):
    def __init__(self, tensor: torch.Tensor, is_overwritten: bool) -> None:
        super().__init__(tensor.detach().clone() if is_overwritten else tensor)
        self._requires_grad, self._is_overwritten = tensor.requires_grad, is_overwritten

    def restored(self) -> torch.Tensor:
        leaf = self.get().detach().requires_grad_(self._requires_grad)
        return leaf.clone() if self._is_overwritten else leaf  # autograd allows no write into a leaf


class _Slot:
    """Stands for one saved tensor, and lives as long as autograd needs that."""

    def __init__(self, run: _Run, tensor: torch.Tensor) -> None:
        self.run, self.type = run, (tensor.shape, tensor.dtype)
        self.kept: Kept | None = None

    def get(self) -> torch.Tensor:
        self.run.again()
        assert self.kept
        return self.kept.get()


class _Run:
    """One run of a section, between its two passes."""

    def __init__(self, section: Section, calls: Sequence[Call], values: code.Values) -> None:
        self._section, self._calls = section, calls
        self._inputs: code.Values | None = {key: _without_history(value, key in section.copied) for key, value in values.items()}
        self._slots: list[weakref.ref[_Slot]] = []
        kind = section.device.type
        self._autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), cache_enabled=False)

    def pack(self, tensor: torch.Tensor) -> _Slot:
        slot = _Slot(self, tensor)
        self._slots.append(weakref.ref(slot))
        return slot

    def again(self) -> None:
        """Fills the slots, unless it has done so."""
        inputs, self._inputs = self._inputs, None
        if inputs is None:
            return
        saved: list[Kept] = []
        with torch.enable_grad(), self._autocast, saved_tensors_hooks(lambda tensor: saved.append(Kept(tensor)), lambda _: torch.empty(0)):
            code.run(self._calls, pytree.tree_map_only(_Input, _Input.restored, inputs))
        slots = [reference() for reference in self._slots]
        if len(saved) != len(slots) or any(slot and slot.type != _type_of(kept.get()) for slot, kept in zip(slots, saved, strict=True)):
            raise LayoutError(f"the module {self._section.module!r} did something else when it ran again, so it cannot be recomputed")
        for slot, kept in zip(slots, saved, strict=True):
            if slot:
                slot.kept = kept


def _type_of(tensor: torch.Tensor) -> tuple[torch.Size, torch.dtype]:
    return tensor.shape, tensor.dtype


def _without_history(value: Any, is_overwritten: bool) -> Any:
    """Returns what to keep of an input. It must not refer to autograd's graph, which refers to it."""
    if isinstance(value, Frame):
        return dataclasses.replace(value, anchor=None, tokens=[], weights={}, freed={})
    return pytree.tree_map_only(torch.Tensor, lambda tensor: _Input(tensor, is_overwritten), value)
