"""Turns a rank's instructions into calls.

The rank's program decides each op's type, tensors and sizes. Its other arguments, such as a
dtype or a number that depends on data, come from the node of the exported graph.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload

from .._errors import LayoutError
from .._views import ints
from . import code, fsdp, moves, recompute, reducing, regather, routing, special
from .code import BREAK, Call, Group, Item, Plain, Read, around_compiled, uncompiled
from .moves import Move
from .pieces import Message, indexes, ranges_from
from .program import RankProgram

#: The key under which the values hold their Frame.
FRAME = object()

_PROBABILITIES = ("p", "dropout_p", "dropout")


def _is_op(node: fx.Node) -> bool:
    return node.op == "call_function" and node.target is not operator.getitem


def _bodies(node: fx.Node) -> list[fx.GraphModule]:
    attributes = [_attribute(arg) for arg in node.args if isinstance(arg, fx.Node) and arg.op == "get_attr"]
    return [attribute for attribute in attributes if isinstance(attribute, fx.GraphModule)]


def _attribute(node: fx.Node) -> Any:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def _numbered(graph: fx.Graph) -> Iterator[fx.Node]:
    """Yields the nodes in the order of the ops' indexes."""
    for node in filter(_is_op, graph.nodes):
        yield node
        for body in _bodies(node):
            yield from _numbered(body.graph)


def holds_tensor(arg: Any) -> bool:
    return isinstance(arg, fx.Node) and isinstance(arg.meta.get("val"), torch.Tensor)


def named_arguments(node: fx.Node) -> dict[str, Any]:
    assert isinstance(node.target, OpOverload)
    return {**dict(zip([argument.name for argument in node.target._schema.arguments], node.args, strict=False)), **node.kwargs}


def _is_sizes(value: Any) -> bool:
    return type(value) is int or isinstance(value, (list, tuple)) and all(type(size) is int for size in value)


def _names(slots: Sequence[Message]) -> list[str]:
    return [name for slot in slots for name in slot["vars"]]


class Translator:
    def __init__(self, program: RankProgram, graph: fx.Graph, weighed: Collection[fx.Node]) -> None:
        """`weighed` holds the mean losses whose microbatches are weighed by their labels."""
        self._program, self._weighed = program, weighed
        self._nodes = list(_numbered(graph))
        self._weights = {tensor["value"] for tensor in program.message["tensors"] if tensor["role"] == "parameter"}
        #: Values that the calls read and nothing writes.
        self.constants: code.Values = {}
        #: Whether any op draws random numbers.
        self.is_random = False
        # A body's placeholders stand for its op's last operands.
        self._outer: dict[fx.Node, Any] = {}
        # The results of moves that have memory of their own, and those that the backward pass gathers again.
        self._copies: set[str] = set()
        self._regathered: dict[str, tuple[Move, str]] = {}
        # For each activation that is gathered again, the key of its regather.Gathered.
        self._noted: dict[str, Hashable] = {}
        for name, value in program.values.items():
            if value["standIn"]:
                own = program.type_of(name)
                self.constants[name] = torch.empty((), dtype=own.dtype, device=program.device).expand([abs(size) for size in own.shape])

    def chunks(self) -> list[list[Item]]:
        """Returns the items of each of the rank's chunks."""
        message = self._program.message
        chunks: list[list[Item]] = [[] for _ in range(message["schedule"]["chunks"] if message.get("schedule") else 1)]
        instructions = iter(message["instructions"])
        for section in message["sections"]:
            items = self.items(list(itertools.islice(instructions, section["instructions"])))
            if module := section["recomputed"]:
                items = [Group(items, recompute.Section(module, set(section["copied"]), self._program.device).wrap)]
            chunks[section["chunk"]] += items
        chunks[0] += self.items(list(instructions))
        return chunks

    def items(self, instructions: Sequence[Message]) -> list[Item]:
        items: list[Item] = []
        ahead = None
        for bucket, run in itertools.groupby(instructions, lambda instruction: (instruction.get("move") or {}).get("bucket")):
            if bucket:
                messages = [instruction["move"] for instruction in run]
                if self._weights.issuperset(message["input"] for message in messages):
                    # Each bucket of weights is gathered while the ops of the one before it run.
                    start, finish = self._fetch(messages)
                    items.insert(len(items) if ahead is None else ahead, start)
                    items.append(finish)
                    ahead = len(items)
                else:
                    items += [self._moves(messages), *self._notes(messages)]
                continue
            for instruction in run:
                if instruction.get("op"):
                    items += self._op(instruction["op"])
                elif instruction.get("move"):
                    items += [self._moves([instruction["move"]]), *self._notes([instruction["move"]])]
                elif instruction.get("routing") or instruction.get("exchange"):
                    items.append(routing.call_of(instruction, self._program))
                else:
                    source, target, output = operator.itemgetter("source", "target", "output")(instruction["assignment"])
                    items.append(Plain(torch.ops.aten.copy_.default, (Read(target), Read(source)), {}, output or object()))
        return items

    def _read_moves(self, messages: Sequence[Message]) -> tuple[list[Move], list[str], list[str]]:
        """Returns some moves, with their inputs and their outputs."""
        made = [self._program.move(message) for message in messages]
        inputs, outputs = [message["input"] for message in messages], [message["output"] for message in messages]
        for move, message in zip(made, messages, strict=True):
            if move.route:
                self._copies.add(message["output"])
            if message["regather"] and message["fsdp"]:
                self._regathered[message["output"]] = move, message["input"]
        return made, inputs, outputs

    def _notes(self, messages: Sequence[Message]) -> Iterator[Call]:
        for message in messages:
            if message["regather"] and not message["fsdp"]:
                key = self._noted[message["output"]] = object()
                yield regather.noting(self._program.move(message), message["input"], message["output"], key)

    def _fetch(self, messages: Sequence[Message]) -> tuple[Call, Call]:
        made, inputs, outputs = self._read_moves(messages)
        between = [object(), object()]
        return Call(uncompiled(functools.partial(fsdp.start_fetch, made)), inputs, between), Call(
            uncompiled(fsdp.finish_fetch), between, outputs
        )

    def _moves(self, messages: Sequence[Message]) -> Call:
        made, inputs, outputs = self._read_moves(messages)
        if away := self._program.values.get(inputs[0], {}).get("away"):
            return Call(uncompiled(functools.partial(routing.move_rows, made[0], away["dim"])), inputs, outputs)
        if not outputs[0]:
            return Call(uncompiled(functools.partial(moves.send, made[0])), [FRAME, *inputs], [])
        if not inputs[0]:
            return Call(uncompiled(functools.partial(moves.receive, made[0])), [FRAME], outputs)
        return Call(uncompiled(functools.partial(moves.move_all, made)), inputs, outputs)

    def _op(self, local: Message) -> list[Item]:
        op, node = local["op"], self._nodes[local["index"]]
        if holds_tensor(node) and not op["name"].endswith(node.name) and not isinstance(node.target, HigherOrderOperator):
            raise LayoutError(f"op {local['index']} is {op['name']!r} in the plan, but {node.name!r} in the export")
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            return []
        if isinstance(node.target, HigherOrderOperator) and not any(block["inputs"] for block in local["blocks"]):
            return [self._bodies(local, node)]
        outputs = [name for name in _names(op["outputs"]) if name]
        # What is no single tensor, such as a number or a list, is kept under the node.
        key: Hashable = outputs[0] if holds_tensor(node) else node
        items: list[Item] = self._aten(local, node, key) if isinstance(node.target, OpOverload) else [self._as_exported(op, node, key)]
        if isinstance(results := node.meta.get("val"), (list, tuple)):
            positions = [i for i, result in enumerate(results) if isinstance(result, torch.Tensor)]
            items += [Plain(operator.getitem, (Read(node), i), {}, name) for i, name in zip(positions, outputs, strict=True)]
        if noted := [self._noted[name] for name in local["keeps"] if name in self._noted]:
            items = [regather.keeping_shards(noted, items)]
        return self._free_gathered(local["keeps"], outputs, items)

    def _scalar(self, arg: Any) -> Any:
        """Returns an argument of the exported node, with a reference for each number that another node gives."""

        def reference(node: fx.Node) -> Any:
            return self._scalar(self._outer[node]) if node in self._outer else Read(node)

        return fx.node.map_arg(arg, reference)

    def _as_exported(self, op: Message, node: fx.Node, key: Hashable) -> Plain:
        """Returns a function of sizes, or a loop or another op with bodies of its own, all of whose tensors are whole."""
        tensors = iter(_names(op["inputs"]))

        def argument(arg: fx.Node) -> Any:
            if arg.op == "get_attr":
                self.constants[arg] = _attribute(arg)
            return Read(next(tensors)) if holds_tensor(arg) else self._scalar(arg)

        assert callable(node.target)
        return Plain(node.target, fx.node.map_arg(node.args, argument), dict(fx.node.map_arg(node.kwargs, argument)), key)

    def _arguments(self, op: Message, target: OpOverload[..., Any], node: fx.Node) -> dict[str, Any]:
        exported, slots = named_arguments(node), {slot["name"]: slot["vars"] for slot in op["inputs"]}
        arguments: dict[str, Any] = {}
        for argument in target._schema.arguments:
            name, attribute = argument.name, op["attrs"].get(argument.name, {})
            value = exported.get(name)
            if name in slots:
                refs = [Read(operand) if operand else None for operand in slots[name]]
                arguments[name] = refs if isinstance(value, (list, tuple)) else refs[0]
            elif (value is None or _is_sizes(value)) and attribute.keys() & {"int", "ints"}:
                arguments[name] = int(attribute["int"]) if "int" in attribute else list(ints(attribute["ints"]["values"]))
            elif name in exported and (attribute or not _is_sizes(value) or not argument.has_default_value()):
                arguments[name] = self._scalar(value)
        if "sparse" in arguments:  # collectives take dense gradients
            arguments["sparse"] = False
        return arguments

    def _aten(self, local: Message, node: fx.Node, key: Hashable) -> list[Item]:
        op = local["op"]
        target = operator.attrgetter(op["type"])(torch.ops)
        arguments = self._arguments(op, target, node)
        self._check_writes(local, target)
        counted = {name: object() for name in local["rowAttrs"]}
        counts = [routing.counting(arguments[name], local["routing"], count) for name, count in counted.items()]
        arguments.update({name: Read(count) for name, count in counted.items()})
        masking = self._causal_mask(local, target, arguments) if local.get("causalRows") else []
        items = [*counts, *masking, *self._with_arguments(local, target, node, arguments, key)]
        if local["zeros"]:
            items.append(Plain(special.zeroed, (Read(key),), {}, key))
        if local.get("scale") is not None:
            items.append(Plain(operator.mul, (Read(key), local["scale"]), {}, key))
        return items

    def _causal_mask(self, local: Message, target: OpOverload[..., Any], arguments: dict[str, Any]) -> list[Item]:
        """Gives attention a mask in place of its argument `is_causal`."""
        if not any(argument.name == "attn_mask" for argument in target._schema.arguments):
            raise LayoutError(f"{target} takes no mask, so its queries cannot be cut; call scaled_dot_product_attention")
        places, mask = object(), object()
        self.constants[places] = indexes(ranges_from(local["causalRows"]["ranges"]), self._program.device)
        call = Plain(special.causal_mask, (Read(places), arguments["query"], arguments["key"], arguments.get("attn_mask")), {}, mask)
        arguments.update(attn_mask=Read(mask), is_causal=False)
        return [call]

    def _with_arguments(
        self, local: Message, target: OpOverload[..., Any], node: fx.Node, arguments: dict[str, Any], key: Hashable
    ) -> list[Item]:
        if local.get("statistics") or node in self._weighed:
            return [self._with_statistics(local, target, node, arguments, key)]
        if local["lookups"]:
            return self._looked_up(local, target, arguments, key)
        if self._program.is_converted and isinstance(arguments.get("running_mean"), Read):
            return _beside_running_statistics(target, arguments, key)
        call = _call(target, arguments, key)
        if target is torch.ops.aten.copy_.default:
            call.target = special.copy_into
        if not _is_random(target, arguments):
            return [call]
        self.is_random = True
        (graph,) = code.assemble([call], [key])
        stream = local["index"], int(local.get("randomStream") or 0)
        seeded = functools.partial(special.seeded, graph.function, stream, self._program.device)
        return [Call(uncompiled(seeded), [FRAME, *graph.reads], [key])]

    def _check_writes(self, local: Message, target: OpOverload[..., Any]) -> None:
        written = {argument.name for argument in target._schema.arguments if argument.alias_info and argument.alias_info.is_write}
        operands = [(slot["name"], name) for slot in local["op"]["inputs"] for name in slot["vars"]]
        for k, (slot, name) in enumerate(operands):
            if slot not in written or k in local["writes"]:
                continue
            tensor = name.partition("~")[0]
            if self._program.stages:
                raise LayoutError(f"{target} writes into {tensor!r}, which a pipeline cannot follow; use the tensor's own in-place method")
            if name in self._copies:
                raise LayoutError(
                    f"{target} writes into its argument {slot!r}, which it has to reshard; keep {tensor!r} whole, on its stage"
                )

    def _with_statistics(
        self, local: Message, target: OpOverload[..., Any], node: fx.Node, arguments: dict[str, Any], key: Hashable
    ) -> Call:
        function = reducing.function_of(self._program, local, target, node.name, node in self._weighed)
        tensors = {name: value.key for name, value in arguments.items() if isinstance(value, Read)}

        def call(frame: moves.Frame, *values: torch.Tensor) -> tuple[Any]:
            return (function(frame, {**arguments, **dict(zip(tensors, values, strict=True))}),)

        return Call(uncompiled(call), [FRAME, *tensors.values()], [key])

    def _looked_up(self, local: Message, target: OpOverload[..., Any], arguments: dict[str, Any], key: Hashable) -> list[Item]:
        operands: list[Hashable] = list(_names(local["op"]["inputs"]))
        before: list[Item] = []
        after: list[Item] = []
        for lookup in local["lookups"]:
            table, located, index = object(), object(), object()
            self.constants[table] = special.positions(int(lookup["size"]), ranges_from(lookup["held"]), self._program.device)
            from_the_end = target._opname.removeprefix("_unsafe_").rstrip("_") in ("index", "index_put")
            before.append(Plain(special.locate, (Read(table), Read(operands[lookup["indices"]]), from_the_end), {}, located))
            operands[lookup["indices"]] = index
            if lookup["writes"]:
                rows = sum(stop - start for start, stop in ranges_from(lookup["held"]))
                before.append(Plain(special.or_spare_row, (Read(located), rows), {}, index))
                continue
            before.append(Plain(torch.ops.aten.clamp_min.default, (Read(located), 0), {}, index))
            if not lookup["held"]:
                padded = object()
                before.append(Plain(special.with_a_row, (Read(operands[lookup["table"]]), lookup["dim"]), {}, padded))
                operands[lookup["table"]] = padded
            after.append(Plain(special.masked, (Read(key), Read(located), tuple(lookup["outputDims"])), {}, key))
        replacements = iter(operand for operand in operands if operand != "")
        local_arguments = fx.node.map_aggregate(arguments, lambda arg: Read(next(replacements)) if isinstance(arg, Read) else arg)
        call = _call(target, dict(local_arguments), key)
        if written := tuple(lookup["dim"] for lookup in local["lookups"] if lookup["writes"]):
            call = Plain(special.written, (target, written, bool(local["writes"]), *call.args), call.kwargs, key)
        return [*before, call, *after]

    def _free_gathered(self, kept: Sequence[str], outputs: Sequence[str], items: list[Item]) -> list[Item]:
        gathered = [name for name in kept if name in self._regathered]
        if not gathered:
            return items
        made, shards = zip(*[self._regathered.pop(name) for name in gathered], strict=True)
        free = Call(uncompiled(functools.partial(fsdp.free_gathered, made)), [FRAME, *shards, *gathered, *outputs], outputs)
        # In a graph of its own, the op's backward pass runs only after the weights are back.
        return [BREAK, *items, free]

    def _bodies(self, local: Message, node: fx.Node) -> Call:
        """Returns an op whose bodies read the values around it: a branch, or a region such as no_grad."""
        operands = node.args[-1] if isinstance(node.args[-1], (list, tuple)) else node.args
        for body in _bodies(node):
            placeholders = body.graph.find_nodes(op="placeholder")
            self._outer.update(zip(placeholders, operands[len(operands) - len(placeholders) :], strict=True))
        blocks = [(self.items(block["instructions"]), block["outputs"]) for block in local["blocks"]]
        is_branch = node.target is torch.ops.higher_order.cond
        condition: list[Hashable] = []
        if is_branch:
            condition = [_names(local["op"]["inputs"])[0] if holds_tensor(node.args[0]) else self._scalar(node.args[0]).key]
        reads = list(dict.fromkeys([*condition, *(key for items, outputs in blocks for key in code.inputs_of(items, outputs))]))
        bodies = [(code.assemble(items, outputs), outputs) for items, outputs in blocks]
        region = _region(node)

        @around_compiled
        def call(*args: Any) -> tuple[Any, ...]:
            calls, outputs = bodies[1 if is_branch and not args[0] else 0]
            values = dict(zip(reads, args, strict=True))
            with region():
                code.run(calls, values)
            return tuple(map(values.__getitem__, outputs))

        return Call(call, reads, _names(local["op"]["outputs"]))


def _call(target: OpOverload[..., Any], arguments: dict[str, Any], key: Hashable) -> Plain:
    """Passes the leading arguments by position, since some have names that are keywords in Python."""
    leading = itertools.takewhile(lambda argument: argument.name in arguments and not argument.kwarg_only, target._schema.arguments)
    names = [argument.name for argument in leading]
    return Plain(target, [arguments[name] for name in names], {name: arguments[name] for name in arguments if name not in names}, key)


def _beside_running_statistics(target: OpOverload[..., Any], arguments: dict[str, Any], key: Hashable) -> list[Item]:
    """Returns a norm with its parameters in the dtype of its buffers, which it needs, and which `precision` leaves alone."""
    casts = {
        name: Plain(torch.ops.aten.type_as.default, (arguments[name], arguments["running_mean"]), {}, object())
        for name in ("weight", "bias")
        if arguments.get(name) is not None
    }
    return [*casts.values(), _call(target, {**arguments, **{name: Read(cast.key) for name, cast in casts.items()}}, key)]


def _is_random(target: OpOverload[..., Any], arguments: dict[str, Any]) -> bool:
    """Whether an op may draw random numbers. One from outside PyTorch need not say so."""
    if target.namespace != "aten":
        return True
    if torch.Tag.nondeterministic_seeded not in target.tags or arguments.get("train") is False:
        return False
    defaults = {argument.name: argument.default_value for argument in target._schema.arguments}
    return all(arguments.get(name, defaults.get(name)) != 0 for name in _PROBABILITIES)


def _region(node: fx.Node) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    if node.target is torch.ops.higher_order.wrap_with_set_grad_enabled and not node.args[0]:
        return torch.no_grad
    if node.target is torch.ops.higher_order.wrap_with_autocast:
        settings: Sequence[Any] = node.args[:4]
        return functools.partial(torch.autocast, *settings)
    return contextlib.nullcontext
