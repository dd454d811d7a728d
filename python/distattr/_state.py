"""Gives the tensors of a nested state dict the flat names that torch.distributed.checkpoint does."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from ._errors import LayoutError

if TYPE_CHECKING:
    import torch

    State = Mapping[str, Any] | torch.nn.Module | torch.optim.Optimizer


class Leaf(NamedTuple):
    """A value of a state dict, which need not be a tensor."""

    value: Any
    #: "parameter", "buffer", or "state" for an optimiser's.
    role: str
    #: Whether it lies in an inner container, as an optimiser's settings do.
    nested: bool


def leaves(state: State) -> dict[str, Leaf]:
    """Returns the values of a state dict, under their keys and indexes joined by dots."""
    found: dict[str, Leaf] = {}
    for name, leaf in _walk(state, (), "parameter"):
        if name in found:
            raise LayoutError(f"two entries of the state dict have the flat name {name!r}")
        found[name] = leaf
    return found


def _walk(value: Any, path: tuple[str, ...], role: str) -> Iterator[tuple[str, Leaf]]:
    import torch

    buffers: set[str] = set()
    if isinstance(value, torch.nn.Module):
        buffers = {name for name, _ in value.named_buffers(remove_duplicate=False)}
    if isinstance(value, (torch.nn.Module, torch.optim.Optimizer)):
        value = value.state_dict()
    if isinstance(value, Mapping):
        if "state" in value and "param_groups" in value:
            role = "state"
        for key, inner in value.items():
            yield from _walk(inner, (*path, str(key)), "buffer" if key in buffers else role)
    elif not path:
        raise TypeError(f"a state is a mapping, a module or an optimiser, not {type(value).__name__}")
    elif isinstance(value, (list, tuple)):
        for index, inner in enumerate(value):
            yield from _walk(inner, (*path, str(index)), role)
    else:
        yield ".".join(path), Leaf(value, role, len(path) > 1)
