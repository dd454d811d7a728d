"""Runs a batch in microbatches or through a pipeline, behind the same `forward` and `backward` as any module.

If the model returns its loss, `forward` runs both passes of every microbatch on a schedule, and
`backward` hands over the gradients. Otherwise all microbatches go forwards, and autograd takes them back.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._errors import InvalidArgument
from .chunks import ChunkEnd
from .code import Values, around_compiled, uncompiled
from .moves import Frame
from .node import Node, in_backward_pass
from .runner import Runner
from .schedule import Schedule, passes
from .updates import Gradients

Number = torch.Tensor | float


class Pipeline:
    def __init__(self, runner: Runner, batched: Sequence[bool], may_schedule: bool) -> None:
        """`batched` marks the inputs that are cut into microbatches."""
        self.runner, self.batched = runner, batched
        self.count: int = runner.program.message["microbatches"]
        outputs = enumerate(zip(runner.outputs, runner.joins, strict=True))
        numbers = [k for k, (port, join) in outputs if port.differentiated and join.dim is None and not join.is_constant]
        #: The output that a schedule differentiates.
        self.loss = numbers[0] if numbers and self.count > 1 and may_schedule else None
        self.chunks: int = runner.program.message["schedule"]["chunks"]
        self._passes = list(passes(runner.program.message))
        self._schedule: Schedule | None = None

    @around_compiled
    def call(self, tensors: Mapping[str, torch.Tensor], inputs: Sequence[torch.Tensor], seed: int) -> Any:
        batch = _Batch(self, tensors, inputs, seed)
        if batch.is_scheduled and self.runner.program.stages:
            self._scheduled().run(batch)
        else:
            for microbatch, chunk, is_backward in self._passes:
                (batch.backward if is_backward else batch.forward)(microbatch, chunk)
        return batch.finish()

    @uncompiled
    def _scheduled(self) -> Schedule:
        self._schedule = self._schedule or Schedule(self.runner.world, self.runner.program)
        return self._schedule


class _Batch:
    """One call."""

    @uncompiled
    def __init__(self, pipeline: Pipeline, tensors: Mapping[str, torch.Tensor], inputs: Sequence[torch.Tensor], seed: int) -> None:
        if in_backward_pass():
            raise InvalidArgument("a pipeline cannot run again inside a backward pass; do not put it under torch.utils.checkpoint")
        self.pipeline, self.runner, self.seed = pipeline, pipeline.runner, seed
        count = pipeline.count
        self.inputs = [t.tensor_split(count) if cut else [t] * count for t, cut in zip(inputs, pipeline.batched, strict=True)]
        self.start, reductions = self.runner.start(tensors)
        self.anchor, self.gradients = reductions.anchor, reductions.gradients
        self.is_scheduled = pipeline.loss is not None and self.anchor is not None
        self.shards: list[list[torch.Tensor | None]] = []
        self.frames: list[Frame] = []
        # The values of the microbatches that are between two chunks, and the chunks that await their backward pass.
        self._values: dict[int, Values] = {}
        self._ends: dict[tuple[int, int], ChunkEnd] = {}

    @around_compiled
    def forward(self, microbatch: int, chunk: int) -> None:
        self.runner.run(chunk, self._begin(microbatch, chunk))
        self._end(microbatch, chunk)

    @uncompiled
    def _begin(self, index: int, chunk: int) -> Values:
        """Returns the values that a forward pass works on."""
        if chunk == 0:
            anchor = self.anchor
            if self.is_scheduled and anchor is not None:
                anchor = anchor.detach().requires_grad_()
            self.frames.append(Frame(hash((self.seed, index)), anchor))
            self._values[index] = self.runner.with_inputs(self.start, self.frames[index], [parts[index] for parts in self.inputs])
        return self._values[index]

    @uncompiled
    def _end(self, microbatch: int, chunk: int) -> None:
        """Keeps a microbatch's outputs after its last chunk, and on a schedule where each backward pass starts."""
        frame, is_last = self.frames[microbatch], chunk == self.pipeline.chunks - 1
        shards = self.runner.results_in(self._values.pop(microbatch))[0] if is_last else []
        if self.is_scheduled:
            assert frame.anchor is not None
            end = self._ends[microbatch, chunk] = ChunkEnd([*frame.tokens, *(self._loss(frame, shards) if is_last else ())])
            end.hand_on(self._values.get(microbatch, {}), frame.anchor)
            frame.tokens.clear()
            frame.freed.clear()
            shards = [None if shard is None else shard.detach() for shard in shards]
        if is_last:
            self.shards.append(shards)

    @uncompiled
    def backward(self, microbatch: int, chunk: int) -> None:
        if self.is_scheduled:
            self._ends.pop((microbatch, chunk)).backward()

    def _loss(self, frame: Frame, shards: Sequence[torch.Tensor | None]) -> list[torch.Tensor]:
        """Returns a microbatch's share of the loss, if this stage has it."""
        assert self.pipeline.loss is not None
        k = self.pipeline.loss
        loss, port, join = shards[k], self.runner.outputs[k], self.runner.joins[k]
        if loss is None or not loss.requires_grad:
            return []
        return [self.runner.gathered(port, loss) * join.weight(frame.weights)]

    @uncompiled
    def finish(self) -> Any:
        outputs, divisors = zip(*[self._output(k) for k in range(len(self.runner.outputs))], strict=True)
        self.gradients.settle()
        self.runner.world.flush()
        results = list(outputs)
        if self.anchor is not None:
            differentiated = [k for k, port in enumerate(self.runner.outputs) if port.differentiated]
            if self.is_scheduled:
                assert self.pipeline.loss is not None
                names = [self.runner.outputs[k].name for k in differentiated]
                delivery = _Delivery(names, differentiated.index(self.pipeline.loss), divisors[self.pipeline.loss], self.gradients)
                tied = _Deliver.record(delivery, [results[k] for k in differentiated], self.anchor)
            else:
                tokens = [token for frame in self.frames for token in frame.tokens]
                tied = _Tie.record(len(differentiated), *[results[k] for k in differentiated], *tokens, self.anchor)
            for k, result in zip(differentiated, tied, strict=True):
                results[k] = result
        return self.runner.nested(results, [])

    def _output(self, k: int) -> tuple[torch.Tensor, Number]:
        """Returns an output as the caller gets it, and for a number the sum of its microbatches' weights."""
        port, join = self.runner.outputs[k], self.runner.joins[k]
        shards = [shards[k] for shards in self.shards]
        if join.dim is not None:
            parts = [self.runner.hand_over(port, shard) for shard in shards]
            return join.join(parts, []) if self.runner.is_whole(port) or port.value else parts[0], 1.0
        number = None
        divisor: Number = 1.0
        if port.value:
            weights = [join.weight(frame.weights) for frame in self.frames]
            number = join.join([self.runner.gathered(port, shard) for shard in shards if shard is not None], weights)
            divisor = join.divisor(weights)
        if join.weighed_by is not None and self.is_scheduled and k == self.pipeline.loss and self.runner.program.stages:
            divisor = self._from_its_stage(divisor if port.value else None)
        elif not port.value:
            divisor = join.divisor([1.0] * len(shards))
        return self.runner.broadcast(port, number), divisor

    def _from_its_stage(self, weight: Number | None) -> torch.Tensor:
        """Returns, on every stage, the weight of the labels that one of them has counted."""
        program = self.runner.program
        total = torch.as_tensor(weight or 0.0, dtype=torch.float32, device=program.device).clone()
        torch.distributed.all_reduce(total, torch.distributed.ReduceOp.MAX, self.runner.world.group(tuple(sorted(program.stages))))
        return total


@dataclasses.dataclass(frozen=True)
class _Delivery:
    """The gradients that a schedule has left, which are those of the loss times a divisor."""

    outputs: Sequence[str]
    loss: int
    divisor: Number
    gradients: Gradients


class _Deliver(Node):
    @staticmethod
    def forward(ctx: Any, delivery: _Delivery, outputs: Sequence[torch.Tensor], anchor: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.delivery = delivery
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *of_outputs: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        delivery, ctx.delivery = ctx.delivery, None
        if delivery is None:
            raise InvalidArgument("a pipeline's gradients can be taken only once for each call")
        for k, gradient in enumerate(of_outputs):
            if gradient is not None and k != delivery.loss:
                loss, other = delivery.outputs[delivery.loss], delivery.outputs[k]
                raise InvalidArgument(f"the pipeline has differentiated {loss!r}, and cannot also {other!r}; return the whole loss first")
        of_loss = of_outputs[delivery.loss]
        assert of_loss is not None
        delivery.gradients.scale = (of_loss.double() / delivery.divisor).nan_to_num(posinf=0, neginf=0).reshape(())
        return None, None, of_loss.new_empty(0)


class _Tie(Node):
    """Makes a backward pass from any of the outputs reach the other tensors too, on every stage alike."""

    @staticmethod
    def forward(ctx: Any, outputs: int, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.others = len(tensors) - outputs
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors[:outputs])

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, *gradients, *[None] * ctx.others
