"""An input that sequence parallelism gathers: autograd keeps only the rank's shard, and the backward pass gathers it again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from . import code
from .code import Call, Group, Item, uncompiled
from .moves import Move, follow
from .saved import Kept, before_backward


class Gathered:
    """Knows a move's result by its memory, without keeping that alive."""

    def __init__(self, move: Move, shard: torch.Tensor, result: torch.Tensor) -> None:
        self._route, self._shard = move.route, Kept(shard)
        self._storage = result.untyped_storage()._cdata, result.dtype
        self._again: torch.Tensor | None = None

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.layout == torch.strided and (tensor.untyped_storage()._cdata, tensor.dtype) == self._storage

    def again(self) -> torch.Tensor:
        if self._again is None:
            self._again = follow(self._route, self._shard.get())
        return self._again

    def view(self, shape: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
        return self.again().as_strided(shape, strides, offset)


def noting(move: Move, shard: Hashable, result: Hashable, key: Hashable) -> Call:
    """Returns a call that describes the result of a move under a key."""
    return Call(uncompiled(lambda *tensors: (Gathered(move, *tensors),)), [shard, result], [key])


def keeping_shards(noted: Sequence[Hashable], items: Sequence[Item]) -> Group:
    """Returns an op's items, so that it keeps none of some gathered inputs. `noted` holds the keys that describe those."""
    return Group([Call(lambda *_: (), noted, ()), *items], functools.partial(_wrap, noted))


def _wrap(noted: Sequence[Hashable], calls: Sequence[Call], reads: Sequence[Hashable], writes: Sequence[Hashable]) -> Call:
    @uncompiled
    def call(*args: Any) -> tuple[Any, ...]:
        values = dict(zip(reads, args, strict=True))
        gathered: list[Gathered] = [values[key] for key in noted]

        def pack(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
            for source in gathered:
                if source.holds(tensor):
                    return functools.partial(source.view, tensor.shape, tensor.stride(), int(tensor.storage_offset()))
            return Kept(tensor).get

        with saved_tensors_hooks(pack, lambda packed: packed()):
            code.run(calls, values)
        outputs = tuple(map(values.__getitem__, writes))
        for source in gathered:
            before_backward(outputs, source.again)
        return outputs

    return Call(call, reads, writes)
