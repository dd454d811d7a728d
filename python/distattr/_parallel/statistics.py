"""Ops that reduce over a dim of which the rank holds only a part. docs/lowering.md has the formulas.

Each is a generator. It yields the rows of each reduction in turn, is sent all ranks' total, and returns the op's results.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .special import MEAN, NONE, locate, mean_and_variance, moment_sums, wide

Arguments = Mapping[str, Any]
Exchanging = Generator[torch.Tensor, torch.Tensor, Sequence[torch.Tensor]]


@dataclass(frozen=True)
class Cut:
    """The dims that an op reduces."""

    dims: list[int]
    #: The whole tensor's number of elements along them.
    count: int
    #: The indexes that the rank holds of the first, and where each index of that dim is among those, or -1.
    held: torch.Tensor
    positions: torch.Tensor

    def spread(self, row: torch.Tensor) -> torch.Tensor:
        """Gives a row its reduced dims back, with size 1."""
        for dim in self.dims:
            row = row.unsqueeze(dim)
        return row

    def reduced(self, row: torch.Tensor, arguments: Arguments) -> torch.Tensor:
        return self.spread(row) if arguments.get("keepdim") else row


def _shifted(x: torch.Tensor, cut: Cut) -> Generator[torch.Tensor, torch.Tensor, tuple[torch.Tensor, torch.Tensor]]:
    """Returns some scores less the largest of each row, and that. A row that has no finite largest is left as it is."""
    (largest,) = yield x.detach().amax(cut.dims).unsqueeze(0)
    largest = largest.to(x.dtype).nan_to_num(0, 0, 0)
    return x - cut.spread(largest), largest


def exponentials(name: str, arguments: Arguments, cut: Cut) -> Exchanging:
    x = arguments["self"]
    x, largest = yield from _shifted(wide(x.to(arguments.get("dtype") or x.dtype)), cut)
    powers = x.exp()
    (total,) = yield powers.sum(cut.dims).unsqueeze(0)
    if name in ("logsumexp", "special_logsumexp"):
        return [cut.reduced(total.log() + largest, arguments)]
    if "log" in name:
        return [x - cut.spread(total.log())]
    return [powers / cut.spread(total.masked_fill(total == 0, 1) if name == "_safe_softmax" else total)]


def _of_labels(x: torch.Tensor, arguments: Arguments, cut: Cut) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns each sample's score for its label, or 0 if that is not held; the label's weight; and whether it counts."""
    counted = arguments["target"] != arguments.get("ignore_index", -100)
    labels = (arguments["target"] * counted).long()
    located = locate(cut.positions, labels, from_the_end=False)
    scores = x.gather(cut.dims[0], cut.spread(located.clamp_min(0))).squeeze(cut.dims[0])
    weights = counted if arguments.get("weight") is None else arguments["weight"][labels] * counted
    return scores.masked_fill((located < 0) | ~counted, 0), weights.to(x.dtype), counted


def _reduce_losses(losses: torch.Tensor, weights: torch.Tensor, arguments: Arguments) -> list[torch.Tensor]:
    reduction, weight = arguments.get("reduction", MEAN), weights.sum()
    if reduction == NONE:
        return [losses, weight * (losses.ndim == 0)]
    return [losses.sum() / weight if reduction == MEAN else losses.sum(), weight]


def label_score(name: str, arguments: Arguments, cut: Cut) -> Exchanging:
    scores, weights, _ = _of_labels(wide(arguments["self"]), arguments, cut)
    (scores,) = yield scores.unsqueeze(0)
    return _reduce_losses(-scores * weights, weights, arguments)


def cross_entropy(name: str, arguments: Arguments, cut: Cut) -> Exchanging:
    x, _ = yield from _shifted(wide(arguments["self"]), cut)
    scores, weights, counted = _of_labels(x, arguments, cut)
    rows = [x.exp().sum(cut.dims), scores]
    smoothing = arguments.get("label_smoothing", 0.0)
    classes = x.new_ones(()).expand(cut.count) if arguments.get("weight") is None else arguments["weight"].to(x.dtype)
    if smoothing:
        rows.append((x.movedim(cut.dims[0], -1) * classes[cut.held]).sum(-1))
    totals = yield torch.stack(rows)
    losses = (totals[0].log() - totals[1]) * weights
    if smoothing:
        losses = (1 - smoothing) * losses + smoothing / cut.count * (totals[0].log() * classes.sum() - totals[2])
    return _reduce_losses(losses.masked_fill(~counted, 0), weights, arguments)


def _affine(x: torch.Tensor, arguments: Arguments) -> torch.Tensor:
    if arguments.get("weight") is not None:
        x = x * arguments["weight"]
    return x if arguments.get("bias") is None else x + arguments["bias"]


def _root(total: torch.Tensor, order: float) -> torch.Tensor:
    """Has the gradient 0 at 0, as PyTorch's norms do."""
    return total.masked_fill(total == 0, 1).pow(1 / order).masked_fill(total == 0, 0)


def moments(name: str, arguments: Arguments, cut: Cut) -> Exchanging:
    x = wide(arguments["input" if "layer_norm" in name else "self"])
    sums = yield moment_sums(x, cut.dims)
    mean, variance = mean_and_variance(sums, cut.count)
    if "layer_norm" in name:
        mean, inverse = (cut.spread(row).to(x.dtype) for row in (mean, (variance + arguments.get("eps", 1e-5)).rsqrt()))
        return [_affine((x - mean) * inverse, arguments), mean, inverse]
    correction = arguments.get("correction", arguments.get("unbiased"))
    variance = variance * cut.count / max(cut.count - (1 if correction is None else correction), 0)
    return [cut.reduced(row, arguments) for row in (_root(variance, 2) if name.startswith("std") else variance, mean)]


def mean_square(name: str, arguments: Arguments, cut: Cut) -> Exchanging:
    x, eps = wide(arguments["input"]), arguments.get("eps")
    (total,) = yield x.square().sum(cut.dims).unsqueeze(0)
    inverse = cut.spread((total / cut.count + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt())
    return [_affine(x * inverse, arguments), inverse]


def vector_norm(name: str, arguments: Arguments, cut: Cut) -> Exchanging:
    x, order = arguments["self"], arguments.get("ord", 2)
    own = torch.linalg.vector_norm(wide(x.to(arguments.get("dtype") or x.dtype)), order, cut.dims)
    (total,) = yield own.pow(order).unsqueeze(0)
    return [cut.reduced(_root(total, order), arguments)]


def top_k(name: str, arguments: Arguments, cut: Cut) -> Exchanging:
    """Of elements that tie, it takes those with the lowest indexes."""
    x, k = arguments["self"].movedim(cut.dims[0], 0), arguments.get("k", 1)
    if "min" in name:  # NaN wins a minimum too, though it loses among the k smallest
        results = yield from top_k(name.replace("min", "max"), {**arguments, "self": -arguments["self"]}, cut)
        return results if name == "argmin" else [-results[0], results[1]]
    largest = arguments.get("largest", True)
    values, places = (ranked[:k] for ranked in x.detach().sort(dim=0, descending=largest, stable=True))
    # A rank that holds fewer than k makes up the number with elements that lose to all others.
    rows = x.new_full((2, k, *x.shape[1:]), cut.count, dtype=torch.float64)
    rows[0] = -math.inf if largest else math.nan
    rows[:, : len(values)] = torch.stack([values.double(), cut.held[places].double()])
    gathered = yield rows.flatten(0, 1)
    values, indexes = gathered.unflatten(0, (-1, 2, k)).transpose(0, 1).flatten(1, 2)
    indexes, by_index = indexes.sort(0)
    values, by_value = (ranked[:k] for ranked in values.gather(0, by_index).sort(dim=0, descending=largest, stable=True))
    indexes = indexes.gather(0, by_value).long()
    # The rank's own elements stand in for their copies, and so get the gradient.
    located = cut.positions[indexes]
    values = torch.where(located < 0, values.to(x.dtype), x.gather(0, located.clamp_min(0)))
    if name == "topk":
        return [best.movedim(0, cut.dims[0]) for best in (values, indexes)]
    return [cut.reduced(best[0], arguments) for best in ([indexes] if name.startswith("arg") else [values, indexes])]


#: By the kind of statistics. Each takes the op's name without its overload.
KINDS: dict[str, Callable[[str, Arguments, Cut], Exchanging]] = {
    kind.__name__: kind for kind in (exponentials, label_score, cross_entropy, moments, mean_square, vector_norm, top_k)
}
