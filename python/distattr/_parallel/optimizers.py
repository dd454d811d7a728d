"""Makes the state dict of any optimiser over shards say which parts of the whole they are.

A checkpoint takes plain tensors of one name to be copies, and would keep only one rank's.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakTensorKeyDictionary

from .._errors import LayoutError
from .shard import Shard
from .weights import Weight

_weights = WeakTensorKeyDictionary()
_seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def note_shard(parameter: torch.Tensor, weight: Weight) -> None:
    """Says that a parameter is this rank's part of a weight."""
    _watch_optimizers()
    _weights[parameter] = weight


@functools.cache
def _watch_optimizers() -> None:
    # An optimiser has no state before its first step.
    register_optimizer_step_pre_hook(lambda optimizer, *_: adapt(optimizer))


def adapt(optimizer: Optimizer) -> None:
    if optimizer in _seen:
        return
    _seen.add(optimizer)
    if any(parameter in _weights for parameter in _parameters(optimizer)):
        optimizer.register_state_dict_post_hook(_wrap)
        optimizer.register_load_state_dict_pre_hook(_unwrap)


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _wrap(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    def wrapped(parameter: torch.Tensor, field: str, value: Any) -> Any:
        weight: Weight | None = _weights.get(parameter)
        if weight is None or not isinstance(value, torch.Tensor) or not value.ndim:
            return value
        if value.shape != parameter.shape:
            raise LayoutError(f"the optimiser's {field!r} of {weight.names[0]!r} is not shaped like its shard, so it is no part of a whole")
        return weight.wrap(value)

    parameters = _parameters(optimizer)
    state = {i: {field: wrapped(parameters[i], field, value) for field, value in own.items()} for i, own in saved["state"].items()}
    return {**saved, "state": state}


def _unwrap(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    state = {
        i: {field: value.local if isinstance(value, Shard) else value for field, value in own.items()} for i, own in saved["state"].items()
    }
    return {**saved, "state": state}
