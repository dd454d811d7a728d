"""Takes parameters to the program, and their gradients back, summed over the ranks that have a term of each."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .moves import Move, as_summed, start_all
from .node import Node
from .steps import Pending
from .world import World


@dataclass(frozen=True)
class Update:
    #: The parameter's name in the program.
    value: str
    move: Move
    #: Whether other stages hold the parameter too.
    across_stages: bool
    #: That in which the program reads it.
    dtype: torch.dtype
    #: Whether each microbatch's gradient is reduced on its own, so that only the rank's part is kept.
    each_microbatch: bool


def in_buckets(updates: Sequence[Update]) -> list[list[Update]]:
    """Returns the updates whose gradients are reduced together, in the order in which those are ready."""
    return _grouped(updates, lambda move: move.backward_bucket)


def _grouped(updates: Sequence[Update], bucket_of: Callable[[Move], int]) -> list[list[Update]]:
    """Returns the updates by bucket, in the order of each one's first. An update in bucket 0 is alone."""
    buckets: dict[int | str, list[Update]] = {}
    for update in updates:
        buckets.setdefault(bucket_of(update.move) or update.value, []).append(update)
    return list(buckets.values())


def _gathered(updates: Sequence[Update], parameters: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Returns the parameters as the program reads them. Only two buckets are on their way at a time, since each needs buffers."""
    values: dict[str, torch.Tensor] = {}
    started: list[tuple[list[Update], Pending]] = []

    def finish_first() -> None:
        bucket, pending = started.pop(0)
        values.update({update.value: tensor.detach() for update, tensor in zip(bucket, pending(), strict=True)})

    for bucket in _grouped(updates, lambda move: move.bucket):
        parts = [parameters[update.value].detach().to(update.dtype) for update in bucket]
        started.append((bucket, start_all([update.move.route for update in bucket], [update.move.bucket for update in bucket], parts)))
        if len(started) > 1:
            finish_first()
    while started:
        finish_first()
    return values


class Reductions:
    """The parameters of one call.

    Each bucket's reduction starts as soon as the backward pass has its gradients, and all are waited for at the end.
    Under a pipeline or with microbatches, the gradients are first added up, and reduced at the end.
    """

    def __init__(self, world: World, updates: Sequence[Update], parameters: Mapping[str, torch.Tensor], pipelined: bool) -> None:
        """`parameters` holds, by value, the part of each that this rank updates."""
        self._values = _gathered(updates, parameters)
        self._take = self._values.__getitem__ if pipelined else self._values.pop
        trained = [update for update in updates if parameters[update.value].requires_grad and torch.is_grad_enabled()]
        self._trained = {update.value for update in trained}
        self.gradients = Gradients(world, trained, self._values, parameters, pipelined)
        #: An empty tensor whose gradient is the last to be taken, or None without autograd.
        self.anchor: torch.Tensor | None = None
        if trained or pipelined and torch.is_grad_enabled():
            root = torch.empty(0, device=world.device, requires_grad=True)
            self.anchor = _Finish.record(self.gradients, root, *[parameters[update.value] for update in trained])

    def enter(self, bucket: Sequence[Update], anchor: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        """Returns a bucket's parameters as the program reads them. Call it as late as can be: that is how early their reduction starts.

        `anchor` is a microbatch's, or else None.
        """
        values = {update.value: self._take(update.value) for update in bucket}
        trained = [update for update in bucket if update.value in self._trained]
        if trained:
            tensors = [values[update.value] for update in trained]
            entered = _Start.record(self.gradients, trained, tensors, self.anchor if anchor is None else anchor)
            values.update(zip([update.value for update in trained], entered, strict=True))
        return tuple(values.values())


class Gradients:
    """The gradients of one call's trained parameters, on their way to the parts that this rank updates."""

    def __init__(
        self,
        world: World,
        updates: Sequence[Update],
        values: Mapping[str, torch.Tensor],
        parameters: Mapping[str, torch.Tensor],
        pipelined: bool,
    ) -> None:
        self._world, self._updates, self._pipelined = world, updates, pipelined
        self._types = {value: (tensor.shape, tensor.dtype, tensor.device) for value, tensor in values.items()}
        self._dtypes = {update.value: parameters[update.value].dtype for update in updates}
        # The sums that are yet to be reduced, the reductions that have started, and the sums of those that have ended.
        self._terms: dict[str, torch.Tensor] = {}
        self._calls: list[tuple[list[str | None], Pending]] = []
        self._reduced: dict[str, torch.Tensor] = {}
        #: What the gradients are multiplied by at the end, unless it is None.
        self.scale: torch.Tensor | None = None

    def add(self, bucket: Sequence[Update], gradients: Sequence[torch.Tensor | None]) -> None:
        """Takes one backward pass's gradients of a bucket."""
        if bucket[0].each_microbatch:
            self.settle()  # so that only one bucket is ever whole
        if bucket[0].each_microbatch or not self._pipelined:
            self._start(bucket, gradients)
            return
        for update, gradient in zip(bucket, gradients, strict=True):
            if gradient is not None and update.value in self._terms:
                self._terms[update.value] += gradient
            elif gradient is not None:
                summed = update.move.backward[0].dtype if update.move.backward else gradient.dtype
                self._terms[update.value] = gradient.to(torch.promote_types(self._dtypes[update.value], summed), copy=True)

    def _start(self, bucket: Sequence[Update], gradients: Sequence[torch.Tensor | None]) -> None:
        routes, terms = [update.move.backward or () for update in bucket], []
        for update, route, gradient in zip(bucket, routes, gradients, strict=True):
            shape, dtype, device = self._types[update.value]
            terms.append(as_summed(route, torch.zeros(shape, dtype=dtype, device=device) if gradient is None else gradient))
        pending = start_all(routes, [update.move.backward_bucket for update in bucket], terms)
        # A parameter that the loss did not reach keeps no gradient, unless another stage may have given it one.
        reached = [gradient is not None or update.across_stages for update, gradient in zip(bucket, gradients, strict=True)]
        self._calls.append(([update.value if used else None for update, used in zip(bucket, reached, strict=True)], pending))

    def settle(self, but: int = 0) -> None:
        """Waits for the reductions that have started, but for the last few."""
        while len(self._calls) > but:
            values, pending = self._calls.pop(0)
            for value, gradient in zip(values, pending(), strict=True):
                if value in self._reduced:
                    self._reduced[value] = self._reduced[value] + gradient
                elif value:
                    self._reduced[value] = gradient.to(torch.promote_types(self._dtypes[value], gradient.dtype))

    def finish(self) -> list[torch.Tensor | None]:
        for bucket in in_buckets(self._updates) if self._pipelined else ():
            if not bucket[0].each_microbatch:
                self._start(bucket, [self._terms.pop(update.value, None) for update in bucket])
                self.settle(but=1)
        self.settle()
        self._world.flush()
        gradients = [self._reduced.pop(update.value, None) for update in self._updates]
        for gradient in gradients:
            if gradient is not None and self.scale is not None:
                gradient.mul_(self.scale)
        return gradients


class _Start(Node):
    @staticmethod
    def forward(ctx: Any, gradients: Gradients, updates: list[Update], values: list[torch.Tensor], anchor: torch.Tensor) -> Any:
        ctx.gradients, ctx.updates = gradients, updates
        ctx.set_materialize_grads(False)
        return tuple(value.detach() for value in values)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[None, ...]:
        ctx.gradients.add(ctx.updates, gradients)
        return None, None, None, None


class _Finish(Node):
    @staticmethod
    def forward(ctx: Any, gradients: Gradients, root: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        ctx.gradients = gradients
        return root.new_empty(0)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, token: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *ctx.gradients.finish()
