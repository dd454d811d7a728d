"""Runs one export of a model: one mode, under one setting of autocast."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from .._errors import InvalidArgument, LayoutError
from . import code
from .code import Call, Item, around_compiled, uncompiled
from .microbatches import Join
from .moves import Frame, Move, Route, follow, move_all
from .pieces import LocalType, Message
from .program import RankProgram
from .translate import FRAME, Translator, holds_tensor
from .updates import Reductions, Update, in_buckets
from .world import World

#: The key under which the values hold the call's Reductions.
_REDUCTIONS = object()
#: Stands for an output among the results.
_TENSOR = object()


@dataclass(frozen=True)
class Port:
    """An input or an output. Its value is empty, and it has no type or move, if this rank holds none of it."""

    name: str
    value: str
    type: LocalType | None
    move: Move | None
    broadcast: Route | None
    differentiated: bool
    is_number: bool

    @staticmethod
    def of(message: Message, program: RankProgram) -> Port:
        value, broadcast = message["value"], message.get("broadcast")
        route = None if broadcast is None or not program.stages else program.routes[broadcast]
        shape = program.type_of(value).whole_shape if value else route[-1].shape if route else (0,)
        return Port(
            message["name"],
            value,
            program.type_of(value) if value else None,
            program.move(message["move"]) if value else None,
            route,
            message["differentiated"],
            all(size == 1 for size in shape),
        )


@dataclass(frozen=True)
class Options:
    local_inputs: bool
    local_outputs: bool


def results_of(exported: ExportedProgram) -> list[Any]:
    """Returns the nodes, or the constants, that a graph returns."""
    return list(exported.graph.find_nodes(op="output")[0].args[0])


class Runner:
    """Runs a batch, or under a pipeline one microbatch."""

    def __init__(self, world: World, program: RankProgram, exported: ExportedProgram, joins: Sequence[Join], options: Options) -> None:
        self.world, self.program, self.joins, self.options = world, program, joins, options
        self.inputs = [Port.of(port, program) for port in program.message["inputs"]]
        self.outputs = [Port.of(port, program) for port in program.message["outputs"]]
        self.is_pipelined = bool(program.stages) or program.message["microbatches"] > 1
        self._structure = exported.call_spec.out_spec
        # A result is one of the outputs, a number that the graph computes, or a constant.
        self._results = [_TENSOR if holds_tensor(result) else result for result in results_of(exported)]
        self._numbers = [result for result in self._results if isinstance(result, fx.Node)]
        if not self.outputs or self._numbers and self.is_pipelined:
            raise InvalidArgument("the model must return a tensor, and under a pipeline no Python number that depends on data")
        #: By value, the name in the model of each parameter and buffer that this rank holds.
        self.names: dict[str, str] = {}
        translator = Translator(program, exported.graph, [join.weighed_by for join in joins if join.weighed_by])
        self._constants = translator.constants
        self._read_tensors(exported)
        planned = {update["value"] for update in program.message["updates"]}
        parameters = [tensor["value"] for tensor in program.message["tensors"] if tensor["role"] == "parameter"]
        self._frozen = [value for value in parameters if value not in planned]
        self.updates = self._read_updates()
        self._buckets = in_buckets(self.updates)
        chunks = translator.chunks()
        self.is_random = translator.is_random
        self._written = set(_written(program.message["instructions"]))
        if gathered := [update.value for update in self.updates if update.move.route and update.value in self._written]:
            raise LayoutError(f"the model writes into {gathered[0]!r}, of which optimizer.shard leaves it only a copy")
        if converted := [value for value in parameters if self.program.is_converted and value in self._written]:
            raise LayoutError(f"the model writes into {converted[0]!r}, of which precision.compute leaves it only a copy")
        self._chunks = self._assemble(chunks, [*(port.value for port in self.outputs if port.value), *self._numbers])

    def _read_tensors(self, exported: ExportedProgram) -> None:
        signature = exported.graph_signature
        # The plan knows a tensor by its placeholder if an op's result has its own name.
        names = {**signature.inputs_to_parameters, **signature.inputs_to_buffers, **signature.inputs_to_lifted_tensor_constants}
        constants = set(signature.inputs_to_lifted_tensor_constants.values())
        for tensor in self.program.message["tensors"]:
            value, own = tensor["value"], self.program.type_of(tensor["value"])
            name = tensor["name"] if tensor["name"] in names.values() else names[tensor["name"]]
            if own.partial:
                raise LayoutError(f"the plan makes {name!r} partial, which no weight can be")
            if name not in constants:
                self.names[value] = name
                continue
            whole = exported.constants[name]
            assert isinstance(whole, torch.Tensor)
            if whole.is_meta or isinstance(whole, FakeTensor):
                raise InvalidArgument(f"the model's attribute {name!r} has no values; make it a buffer, or give it its values")
            self._constants[value] = own.held.take(whole.detach()).to(self.program.device if whole.ndim else whole.device)

    def _read_updates(self) -> list[Update]:
        """Returns the updates that have something to do. The other parameters are read as they are."""
        others = set(self.program.stages) - {self.world.rank}
        updates = []
        for message in self.program.message["updates"]:
            value, move = message["value"], self.program.move(message["move"])
            across_stages = any(others.intersection(step.group) for step in move.backward or ())
            if move.route or move.backward or self.is_pipelined or self.program.is_converted:
                updates.append(Update(value, move, across_stages, self.program.type_of(value).dtype, message["eachMicrobatch"]))
        return updates

    def frozen(self) -> list[str]:
        """Returns the names in the model of this rank's parameters that the program does not train."""
        return [self.names[value] for value in self._frozen]

    def stored_types(self) -> dict[str, LocalType]:
        """Returns, by name in the model, what this rank keeps between steps. Of a parameter that is the part which it updates."""
        updated = {update["value"]: self.program.types[update["type"]] for update in self.program.message["updates"]}
        return {name: updated.get(value) or self.program.type_of(value) for value, name in self.names.items()}

    def _assemble(self, chunks: Sequence[Sequence[Item]], results: Sequence[Hashable]) -> list[list[Call]]:
        """Returns each chunk's calls, with one that enters each bucket of parameters just before the first of them is read."""
        waiting: dict[Hashable, list[Update]] = {update.value: bucket for bucket in self._buckets for update in bucket}

        def entering(keys: Sequence[Hashable]) -> Iterator[Call]:
            for key in keys:
                if bucket := waiting.get(key):
                    values = [update.value for update in bucket]
                    yield Call(uncompiled(functools.partial(_enter, bucket)), [_REDUCTIONS, FRAME], values)
                    for value in values:
                        del waiting[value]

        entered = [[each for item in items for each in (*entering(item.reads), item)] for items in chunks]
        entered[-1] += entering(results)
        calls = []
        for items in reversed(entered):
            calls.append(code.assemble(items, results))
            results = code.inputs_of(items, results)
        return calls[::-1]

    @uncompiled
    def start(self, tensors: Mapping[str, torch.Tensor]) -> tuple[code.Values, Reductions]:
        """Returns the values that all microbatches of a call start from, given this rank's parameters and buffers by name."""
        values = {value: tensors[name] for value, name in self.names.items()}
        for value in self._frozen:
            values[value] = values[value].detach().to(self.program.type_of(value).dtype)
        reductions = Reductions(self.world, self.updates, values, self.is_pipelined)
        for update in self.updates:
            del values[update.value]
        return dict([*self._constants.items(), *values.items(), (_REDUCTIONS, reductions)]), reductions

    @around_compiled
    def run(self, chunk: int, values: code.Values) -> None:
        """Takes a microbatch's values through one of the rank's chunks."""
        code.run(self._chunks[chunk], values)

    @uncompiled
    def with_inputs(self, start: code.Values, frame: Frame, inputs: Sequence[Any]) -> code.Values:
        """Returns the values that a microbatch starts with."""
        values = {**start, FRAME: frame}
        for port, tensor in zip(self.inputs, inputs, strict=True):
            if port.move is None:
                continue
            if self.program.is_converted and port.type:
                tensor = tensor.to(port.type.dtype)
            if port.move.route and not self.options.local_inputs:
                (tensor,) = move_all([port.move], tensor.to(self.program.device) if tensor.requires_grad else tensor)
            # A write into an input would reach only some of the caller's elements, so it reaches none.
            values[port.value] = tensor.to(self.program.device, copy=bool(self._written))
        return values

    @uncompiled
    def results_in(self, values: code.Values) -> tuple[list[torch.Tensor | None], list[Any]]:
        """Returns this rank's shard of each output or None, and the numbers among the results."""
        return [values.get(port.value) for port in self.outputs], [values[node] for node in self._numbers]

    def is_whole(self, port: Port) -> bool:
        """Whether the caller gets all of an output. A single number is whole even if the others are local."""
        return not self.options.local_outputs or port.is_number

    def gathered(self, port: Port, shard: torch.Tensor) -> torch.Tensor:
        """Returns the whole of an output that this stage holds."""
        return move_all([port.move], shard)[0] if port.move and port.move.route else shard

    def broadcast(self, port: Port, whole: torch.Tensor | None) -> torch.Tensor:
        """Returns an output on every stage, given it on its own. What comes from another has no gradient."""
        received = follow(port.broadcast or (), None if whole is None else whole.detach())
        return received if whole is None else whole

    @uncompiled
    def hand_over(self, port: Port, shard: torch.Tensor | None) -> torch.Tensor:
        """Returns an output as the caller gets it. A local one that is on another stage is empty."""
        if not self.is_whole(port):
            return torch.empty(0, device=self.program.device) if shard is None else shard
        return self.broadcast(port, None if shard is None else self.gathered(port, shard))

    @uncompiled
    def nested(self, outputs: Sequence[torch.Tensor], numbers: Sequence[Any]) -> Any:
        """Returns the results as the model's forward does."""
        tensors, computed = iter(outputs), iter(numbers)
        leaves = [next(tensors) if r is _TENSOR else next(computed) if isinstance(r, fx.Node) else r for r in self._results]
        return pytree.tree_unflatten(leaves, self._structure)

    @around_compiled
    def call(self, tensors: Mapping[str, torch.Tensor], inputs: Sequence[torch.Tensor], seed: int) -> Any:
        """Runs a batch, with no pipeline."""
        start, _ = self.start(tensors)
        values = self.with_inputs(start, Frame(seed, None), inputs)
        for chunk in range(len(self._chunks)):
            self.run(chunk, values)
        shards, numbers = self.results_in(values)
        return self.nested(list(map(self.hand_over, self.outputs, shards)), numbers)


def _enter(bucket: Sequence[Update], reductions: Reductions, frame: Frame) -> tuple[torch.Tensor, ...]:
    return reductions.enter(bucket, frame.anchor)


def _written(instructions: Sequence[Message]) -> Iterator[str]:
    """Yields the values that are written in place."""
    for instruction in instructions:
        if assignment := instruction.get("assignment"):
            yield assignment["target"]
        if op := instruction.get("op"):
            inputs = [name for slot in op["op"]["inputs"] for name in slot["vars"]]
            yield from (inputs[k] for k in op["writes"])
            for block in op["blocks"]:
                yield from _written(block["instructions"])
