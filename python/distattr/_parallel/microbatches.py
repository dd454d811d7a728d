"""Cuts a batch into microbatches, and puts their outputs together as the whole batch would have given them."""

from __future__ import annotations

import enum
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import fx
from torch._ops import OpOverload

from .._errors import InvalidArgument
from .export import Arguments
from .special import MEAN, SUM
from .translate import holds_tensor, named_arguments

_CLASS_LOSSES = ("cross_entropy_loss", "nll_loss", "nll_loss_nd", "nll_loss2d")
_KEEP_THE_NUMBER = ("to", "_to_copy", "type_as", "clone", "contiguous", "alias", "detach", "neg", "view", "reshape", "squeeze")


class Reduction(enum.Enum):
    """How a number follows from the samples of a batch."""

    SUM = enum.auto()
    MEAN = enum.auto()
    UNKNOWN = enum.auto()


def batched_inputs(example: Arguments, count: int) -> list[bool]:
    """Marks the tensors among the arguments whose first dim is the batch: those in which it has the size that the first has."""
    tensors = example.tensors()
    name, batch = next(((name, len(tensor)) for name, tensor in tensors.items() if tensor.ndim), ("", 0))
    if not batch or batch % count:
        raise InvalidArgument(f"the pipeline has {count} microbatches, which do not divide the first dim of {name!r}, of size {batch}")
    return [tensor.ndim > 0 and len(tensor) == batch for tensor in tensors.values()]


def one_microbatch(example: Arguments, batched: Sequence[bool], count: int) -> Arguments:
    marks = iter(batched)
    return example.with_leaves(
        [leaf.chunk(count)[0] if isinstance(leaf, torch.Tensor) and next(marks) else leaf for leaf in example.leaves]
    )


@dataclass(frozen=True)
class Join:
    """How one output's microbatches are put together."""

    #: The dim along which they are joined, or None for a number.
    dim: int | None = None
    #: For a number: that they are added, or the mean loss by whose labels they are weighed. Otherwise they weigh alike.
    adds: bool = False
    weighed_by: fx.Node | None = None

    @staticmethod
    def of(node: fx.Node, whole: Sequence[int], count: int) -> Join:
        """Takes the output's node in a microbatch's graph, and its shape for the whole batch."""
        shape = node.meta["val"].shape
        grown = [dim for dim, size in enumerate(shape) if size != whole[dim]] if len(shape) == len(whole) else []
        if len(grown) == 1 and shape[grown[0]] * count == whole[grown[0]]:
            return Join(dim=grown[0])
        if shape != whole or shape.numel() != 1:
            shapes = f"shape {list(whole)} for the batch and {list(shape)} for a microbatch"
            raise InvalidArgument(
                f"the output {node.name!r} has {shapes}, so those cannot be joined; do not return it, or use one microbatch"
            )
        terms = _terms(node)
        if len(terms) == 1 and isinstance(terms[0], fx.Node):
            return Join(weighed_by=terms[0])
        if set(terms) not in ({Reduction.SUM}, {Reduction.MEAN}):
            warnings.warn(f"the output {node.name!r} is no plain sum or mean, so the microbatches' values of it are averaged", stacklevel=2)
        return Join(adds=set(terms) == {Reduction.SUM})

    def weight(self, weights: Mapping[str, torch.Tensor]) -> torch.Tensor | float:
        """Returns a microbatch's weight, given those of its mean losses."""
        return 1.0 if self.weighed_by is None else weights[self.weighed_by.name]

    def divisor(self, weights: Sequence[torch.Tensor | float]) -> torch.Tensor | float:
        return 1.0 if self.adds else sum(weights)

    def join(self, parts: Sequence[torch.Tensor], weights: Sequence[torch.Tensor | float]) -> torch.Tensor:
        if len(parts) == 1:
            return parts[0]
        if self.dim is not None:
            return torch.cat(list(parts), self.dim)
        if self.adds:
            return torch.stack(list(parts)).sum(0)
        total = torch.stack([part.double() * weight for part, weight in zip(parts, weights, strict=True)]).sum(0)
        return (total / self.divisor(weights)).to(parts[0].dtype)


def _terms(node: fx.Node) -> list[Reduction | fx.Node]:
    """Returns what a number is a linear combination of. A node stands for a mean over the labels that are not ignored."""
    if not isinstance(node.target, OpOverload):
        return [Reduction.UNKNOWN]
    name, arguments = node.target.overloadpacket.__name__.rstrip("_"), named_arguments(node)
    tensors = [arg for arg in node.all_input_nodes if holds_tensor(arg)]
    of_numbers = all(arg.meta["val"].numel() == 1 for arg in tensors)
    if of_numbers and (name in _KEEP_THE_NUMBER or name in ("mul", "div") and not holds_tensor(node.args[1])):
        return _terms(tensors[0])
    if of_numbers and name in ("add", "sub"):
        terms = [term for arg in tensors for term in _terms(arg)]
        # A constant that is added in each microbatch is its own mean.
        return terms if holds_tensor(node.args[1]) or Reduction.SUM not in terms else [Reduction.UNKNOWN]
    if name in ("sum", "mean"):
        return [Reduction.SUM if name == "sum" else Reduction.MEAN]
    if any(argument.name == "reduction" for argument in node.target._schema.arguments):
        reduction = arguments.get("reduction", MEAN)
        if reduction == MEAN:
            return [node if name in _CLASS_LOSSES else Reduction.MEAN]
        return [Reduction.SUM if reduction == SUM else Reduction.UNKNOWN]
    return [Reduction.UNKNOWN]
