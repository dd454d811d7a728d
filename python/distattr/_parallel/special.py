"""What an op needs around it to run on shards: masks for a lookup, statistics, and a seed."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .._views import Ranges
from .moves import Frame, Move, move_all
from .pieces import indexes

#: A loss's argument `reduction`.
NONE, MEAN, SUM = range(3)


def positions(size: int, held: Ranges, device: torch.device) -> torch.Tensor:
    """Returns where each index of a dim is among the held ones, or -1."""
    table, own = torch.full((size,), -1, device=device), indexes(held, device)
    table[own] = torch.arange(len(own), device=device)
    return table


def locate(table: torch.Tensor, index: torch.Tensor, from_the_end: bool) -> torch.Tensor:
    """Looks indexes up in a table of positions. One that is out of range fails, as it would in the op."""
    return table[index] if from_the_end else table.index_select(0, index.reshape(-1)).view(index.shape)


def with_a_row(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    """Adds a row of zeros to a table, for an op to select if the rank holds nothing, or to write into in vain."""
    return torch.cat([tensor, tensor.new_zeros((*tensor.shape[:dim], 1, *tensor.shape[dim + 1 :]))], dim)


def written(op: Callable[..., torch.Tensor], dims: Sequence[int], in_place: bool, table: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Runs an op that writes into a table with one more row along some dims. That takes the writes that are other ranks'."""
    padded = table
    for dim in dims:
        padded = with_a_row(padded, dim)
    result = op(padded, *args, **kwargs)[tuple(map(slice, table.shape))]
    return table.copy_(result) if in_place else result.contiguous()


def or_spare_row(located: torch.Tensor, held: int) -> torch.Tensor:
    return located.masked_fill(located < 0, held)


def masked(result: torch.Tensor, located: torch.Tensor, output_dims: Sequence[int]) -> torch.Tensor:
    """Zeroes what the indexes selected that the rank does not hold."""
    shape = [1] * result.ndim
    for size, dim in zip(located.shape, output_dims, strict=True):
        if dim >= 0:
            shape[dim] = size
    return result.masked_fill((located < 0).reshape(shape), 0)


def zeroed(result: torch.Tensor) -> torch.Tensor:
    """Returns zeros through which the backward pass still reaches the op, as it does on the other ranks."""
    return result.masked_fill(result.new_ones((), dtype=torch.bool), 0)


def causal_mask(places: torch.Tensor, query: torch.Tensor, key: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    """Returns a mask by which each query also sees only the keys up to its place in the whole sequence."""
    later = torch.arange(key.shape[-2], device=key.device) > places[:, None]
    if mask is not None and mask.dtype == torch.bool:
        return mask & ~later
    return torch.where(later, -math.inf, query.new_zeros(()) if mask is None else mask)


def copy_into(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    """Is `copy_`, which an export also has for `self.buffer += 1`. Autograd would take that for a second write."""
    return target if target is source else target.copy_(source, non_blocking)


def seeded(function: Callable[..., Any], key: tuple[int, ...], device: torch.device, frame: Frame, *args: Any) -> Any:
    """Runs an op with generators that only the frame and the key decide, and leaves the process's own as they were."""
    seed = hash((frame.seed, *key)) % 2**63
    on_host = device.type == "cpu"
    with torch.random.fork_rng([] if on_host else [device], device_type="cuda" if on_host else device.type):
        torch.default_generator.manual_seed(seed)
        if not on_host:
            torch.get_device_module(device).default_generators[device.index].manual_seed(seed)
        return function(*args)


def mean_loss(op: Callable[..., Any], name: str, move: Move | None, microbatch: bool, frame: Frame, arguments: Mapping[str, Any]) -> Any:
    """Runs a loss over classes whose mean counts the labels of all ranks. Under that name, the frame gets their weight."""
    result = op(**{**arguments, "reduction": SUM})
    total = result[0] if isinstance(result, tuple) else result
    sums = torch.stack([wide(total), _weight_of_labels(arguments).to(wide(total).dtype)])
    if move:
        (sums,) = move_all([move], sums)
    weight = frame.weights[name] = sums[1].detach()
    # A microbatch with no labels adds nothing to the batch's mean, where it would on its own be 0/0.
    mean = (sums[0] / (weight.masked_fill(weight == 0, 1) if microbatch else weight)).to(total.dtype)
    return (mean, weight.to(total.dtype)) if isinstance(result, tuple) else mean


def wide(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor in float32 or more."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def moment_sums(x: torch.Tensor, dims: Sequence[int]) -> torch.Tensor:
    """Returns the sums of a rank's elements and of their squares, as two rows in float64."""
    # Each rank's variance is taken about its own mean, so only the sum over ranks needs the width of float64.
    variance, mean = (moment.double() for moment in torch.var_mean(x, list(dims), correction=0))
    return torch.stack([mean, variance + mean * mean]) * math.prod(x.shape[dim] for dim in dims)


def mean_and_variance(sums: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns those of `count` elements, with no correction, from the total of all ranks' `moment_sums`."""
    mean = sums[0] / count
    return mean, (sums[1] / count - mean * mean).clamp_min(0)


def _weight_of_labels(arguments: Mapping[str, Any]) -> torch.Tensor:
    scores, target, weights = arguments["self"], arguments["target"], arguments.get("weight")
    if target.is_floating_point():  # each sample has probabilities, and counts once
        return torch.full((), scores.numel() // scores.shape[min(1, scores.ndim - 1)], device=scores.device)
    counted: torch.Tensor = target != arguments.get("ignore_index", -100)
    return counted.sum() if weights is None else wide(weights.detach()[target * counted] * counted).sum()


def batch_norm(move: Move, count: int, outputs: int, arguments: Mapping[str, Any]) -> Any:
    """Runs a batch norm in training with the statistics of all ranks' `count` elements of each channel."""
    x = arguments["input"]
    dims, widened = [0, *range(2, x.ndim)], wide(x)
    (sums,) = move_all([move], moment_sums(widened, dims))
    mean, variance = mean_and_variance(sums, count)
    with torch.no_grad():
        for name, value in ("running_mean", mean), ("running_var", variance * count / (count - 1)):
            if (running := arguments.get(name)) is not None:
                running.lerp_(value.to(running.dtype), arguments["momentum"])

    def per_channel(values: torch.Tensor) -> torch.Tensor:
        return values.to(widened.dtype).view(-1, *[1] * (x.ndim - 2))

    inverse = (variance + arguments["eps"]).rsqrt()
    scale = inverse if arguments.get("weight") is None else inverse * arguments["weight"]
    result = (widened - per_channel(mean)) * per_channel(scale)
    if arguments.get("bias") is not None:
        result = result + per_channel(arguments["bias"])
    saved = mean.detach().to(widened.dtype), inverse.detach().to(widened.dtype)
    return result.to(x.dtype) if outputs == 1 else (result.to(x.dtype), *saved)
