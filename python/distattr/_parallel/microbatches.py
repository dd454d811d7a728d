"""Cuts a batch into microbatches, and puts their outputs together as the whole batch would have given them."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.export import ExportedProgram

from .._errors import InvalidArgument
from .export import Arguments
from .special import MEAN, SUM
from .translate import holds_tensor, named_arguments

_CLASS_LOSSES = ("cross_entropy_loss", "nll_loss", "nll_loss_nd", "nll_loss2d")
_LINEAR = ("to", "_to_copy", "type_as", "clone", "contiguous", "alias", "detach", "neg", "view", "reshape", "squeeze", "sum", "mean")
_ALONG_A_DIM = ("softmax", "log_softmax", "cumsum", "cumprod", "sort", "argsort", "flip", "roll")


def first_batch(example: Arguments) -> tuple[str, int]:
    """Returns the name and the first dim of the first tensor that has one."""
    return next(((name, len(tensor)) for name, tensor in example.tensors().items() if tensor.ndim), ("", 0))


def check_global_batch(example: Arguments, stated: int) -> None:
    """A call is a whole step, so its batch must be the plan file's global one, unless that is 0."""
    name, batch = first_batch(example)
    if stated and stated != batch:
        raise InvalidArgument(
            f"the plan has a global_batch of {stated}, but the first dim of {name!r} is {batch}; "
            "give the whole batch as the example, and microbatches to say how it is cut"
        )


def batched_inputs(example: Arguments, count: int) -> list[bool]:
    """Marks the tensors among the arguments whose first dim is the batch: those in which it has the size that the first has."""
    name, batch = first_batch(example)
    if not batch or batch % count:
        raise InvalidArgument(f"the plan has {count} microbatches, which do not divide the first dim of {name!r}, of size {batch}")
    return [tensor.ndim > 0 and len(tensor) == batch for tensor in example.tensors().values()]


def one_microbatch(example: Arguments, batched: Sequence[bool], count: int) -> Arguments:
    marks = iter(batched)
    return example.with_leaves(
        [leaf.chunk(count)[0] if isinstance(leaf, torch.Tensor) and next(marks) else leaf for leaf in example.leaves]
    )


@dataclass(frozen=True)
class Join:
    """How one output's microbatches are put together: along a dim, or for a number as a multiple of their mean."""

    dim: int | None = None
    factor: Fraction = Fraction(1)
    #: The mean loss by whose labels the microbatches are weighed. Without one they weigh alike.
    weighed_by: fx.Node | None = None
    #: Whether the number is the same for every batch, as a learnt temperature is.
    is_constant: bool = False

    def weight(self, weights: Mapping[str, torch.Tensor]) -> torch.Tensor | float:
        """Returns a microbatch's weight, given those of its mean losses."""
        return 1.0 if self.weighed_by is None else weights[self.weighed_by.name]

    def divisor(self, weights: Sequence[torch.Tensor | float]) -> torch.Tensor | float:
        return sum(weights) / float(self.factor)

    def join(self, parts: Sequence[torch.Tensor], weights: Sequence[torch.Tensor | float]) -> torch.Tensor:
        if len(parts) == 1:
            return parts[0]
        if self.dim is not None:
            return torch.cat(list(parts), self.dim)
        total = torch.stack([part.double() * weight for part, weight in zip(parts, weights, strict=True)]).sum(0)
        return (total / self.divisor(weights)).to(parts[0].dtype)


class Comparison:
    """Sets the graph of a microbatch beside that of the whole batch, to find how the one's results make up the other's."""

    def __init__(self, part: ExportedProgram, whole: ExportedProgram, batched: Sequence[bool], count: int) -> None:
        self._count = count
        inputs = [node for node in part.graph.find_nodes(op="placeholder") if node.name in part.graph_signature.user_inputs]
        #: The microbatch's nodes that depend on its samples.
        self._varying = {node for node, cut in zip(filter(holds_tensor, inputs), batched, strict=True) if cut}
        for node in part.graph.nodes:
            if self._varying.intersection(node.all_input_nodes):
                self._varying.add(node)
        if [node.target for node in part.graph.nodes] == [node.target for node in whole.graph.nodes]:
            self._warn_of_mixing(dict(zip(part.graph.nodes, whole.graph.nodes, strict=True)))

    def _warn_of_mixing(self, wholes: Mapping[fx.Node, fx.Node]) -> None:
        for part, whole in wholes.items():
            if not isinstance(part.target, OpOverload) or part not in self._varying or not (grown := _grown(part, whole)):
                continue
            name, arguments = _name(part), named_arguments(part)
            reads_a_total = any(n in self._varying and holds_tensor(n) and not _grown(n, wholes[n]) for n in part.all_input_nodes)
            dims = arguments.get("dims", [arguments.get("dim", -1)])
            along = name in _ALONG_A_DIM and any(dim % part.meta["val"].ndim in grown for dim in dims)
            if len(grown) > 1 or reads_a_total or along or name == "batch_norm" and arguments["training"]:
                warnings.warn(f"{part.name!r} relates the samples of a batch, and will see each microbatch alone", stacklevel=2)
                return

    def join(self, part: fx.Node, whole: fx.Node) -> Join:
        """Returns how an output is joined."""
        shape, whole_shape, grown = part.meta["val"].shape, whole.meta["val"].shape, _grown(part, whole)
        if len(grown) == 1 and shape[grown[0]] * self._count == whole_shape[grown[0]]:
            return Join(dim=grown[0])
        if any(not isinstance(size, int) or size != 1 for size in (*shape, *whole_shape)):
            shapes = f"shape {list(whole_shape)} for the batch and {list(shape)} for a microbatch"
            raise InvalidArgument(f"the output {part.name!r} has {shapes}, so those cannot be joined; do not return it")
        terms = self._terms(part, whole)
        if terms and len({term.factor for term in terms}) > 1:
            raise InvalidArgument(f"the output {part.name!r} adds a sum over the batch to something else; make each of its terms a mean")
        varying = [term for term in terms or () if not term.is_constant]
        if terms is None or len({term.weighed_by for term in varying}) > 1:
            text = "is no sum or mean over the samples, so it will be the mean of the microbatches' values, and not the whole batch's"
            warnings.warn(f"the output {part.name!r} {text}", stacklevel=2)
            return Join(factor=terms[0].factor) if terms else Join()
        return (varying or terms)[0]

    def _terms(self, part: Any, whole: Any) -> list[Join] | None:
        """Returns the terms of a value that does not grow with the batch, or None if it is no linear function of the samples' own."""
        if not isinstance(part, fx.Node):
            return [Join(factor=_ratio(whole, part), is_constant=True)] if part or whole else []
        if part not in self._varying:
            return [Join(is_constant=True)] if _alike(part, whole, set()) else None
        if not isinstance(whole, fx.Node) or part.target != whole.target or not isinstance(part.target, OpOverload):
            return None
        name = _name(part)
        if any(map(_grown, part.all_input_nodes, whole.all_input_nodes)):
            return self._reduction(name, part)
        if name in _LINEAR:
            return self._terms(part.args[0], whole.args[0])
        if name not in ("add", "sub", "mul", "div") or part.kwargs.get("rounding_mode"):
            return None
        left, right = map(self._terms, part.args[:2], whole.args[:2])
        if left is None or right is None or name in ("add", "sub"):
            return None if left is None or right is None else left + right
        if name == "mul" and _is_one_constant(left):
            left, right = right, left
        if not _is_one_constant(right):
            return None
        ratio = right[0].factor if name == "mul" else 1 / right[0].factor
        return [dataclasses.replace(term, factor=term.factor * ratio) for term in left]

    def _reduction(self, name: str, node: fx.Node) -> list[Join] | None:
        """Returns the term of an op that reduces over the samples."""
        assert isinstance(node.target, OpOverload)
        is_loss = any(argument.name == "reduction" for argument in node.target._schema.arguments)
        reduction = named_arguments(node).get("reduction", MEAN) if is_loss else {"sum": SUM, "mean": MEAN}.get(name)
        if reduction == MEAN:
            return [Join(weighed_by=node if name in _CLASS_LOSSES else None)]
        return [Join(factor=Fraction(self._count))] if reduction == SUM else None


def _name(node: fx.Node) -> str:
    assert isinstance(node.target, OpOverload)
    return str(node.target.overloadpacket.__name__).rstrip("_")


def _grown(part: fx.Node, whole: fx.Node) -> list[int]:
    """Returns the dims that are larger for the whole batch. One whose size depends on data is left out."""
    if not holds_tensor(part) or not holds_tensor(whole):
        return []
    sizes = zip(part.meta["val"].shape, whole.meta["val"].shape, strict=False)
    return [dim for dim, (a, b) in enumerate(sizes) if isinstance(a, int) and isinstance(b, int) and a != b]


def _ratio(whole: Any, part: Any) -> Fraction:
    """Returns that of two numbers in the graphs, which differ if they come from the batch's size."""
    return Fraction(1) if whole == part or not part else Fraction(whole / part).limit_denominator(1 << 20)


def _is_one_constant(terms: Sequence[Join]) -> bool:
    return bool(terms) and all(term.is_constant and term.factor == terms[0].factor for term in terms)


def _alike(part: Any, whole: Any, seen: set[fx.Node]) -> bool:
    """Whether two arguments are computed in the same way."""
    if isinstance(part, (list, tuple)):
        return isinstance(whole, (list, tuple)) and len(part) == len(whole) and all(map(_alike, part, whole, [seen] * len(part)))
    if not isinstance(part, fx.Node) or not isinstance(whole, fx.Node):
        return bool(part == whole)
    if part in seen:
        return True
    seen.add(part)
    return part.target == whole.target and _alike([part.args, list(part.kwargs.values())], [whole.args, list(whole.kwargs.values())], seen)
