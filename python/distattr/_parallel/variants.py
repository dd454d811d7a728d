"""Exports and plans a model once for each way in which it is called."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch.export import ExportedProgram

from .._errors import InvalidArgument, LayoutError
from . import microbatches
from .export import Arguments, Skeleton, fingerprint
from .microbatches import Join
from .pieces import Message, dtype_from
from .pipeline import Pipeline
from .program import RankProgram, lower
from .runner import Options, Runner, results_of
from .search import Found, find
from .translate import holds_tensor
from .world import World


class Mode(NamedTuple):
    """All that an export bakes in, besides the example."""

    #: Each module's.
    training: tuple[bool, ...]
    autocast: torch.dtype | None
    #: The arguments that need a gradient.
    input_gradients: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Variant:
    runner: Runner
    #: What takes a whole batch.
    caller: Runner | Pipeline
    #: The shape in which the caller gives each input. It is None for a local one that this stage does not read.
    input_shapes: list[tuple[int, ...] | None]
    #: Whether any stage draws random numbers.
    is_random: bool = False


class Variants:
    def __init__(self, world: World, skeleton: Skeleton, example: Arguments, plan: bytes, options: Options) -> None:
        self.world, self.skeleton, self.example, self.options = world, skeleton, example, options
        self.plan_file = plan.decode("utf-8-sig", errors="replace")
        self._plan = plan
        self._found: Found | None = None
        self._made: dict[Mode, Variant] = {}
        self._first: Runner | None = None
        #: The names of this rank's parameters that the programs do not train.
        self.frozen: list[str] = []

    def mode(self, modules: Sequence[torch.nn.Module], inputs: Mapping[str, torch.Tensor]) -> Mode:
        kind = self.skeleton.device.type
        return Mode(
            tuple([module.training for module in modules]),
            torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None,
            tuple([name for name, tensor in inputs.items() if tensor.requires_grad and torch.is_grad_enabled()]),
        )

    def get(self, mode: Mode) -> Variant:
        """All ranks must ask for the same mode, since a new one is made together."""
        if mode not in self._made:
            with torch.inference_mode(False):
                self._made[mode] = self._make(mode)
        return self._made[mode]

    def search(self, mode: Mode) -> None:
        """Finds the plan, before any variant is made. A model with anything to train is searched in its training mode."""
        model = self.skeleton.model
        trains = any(parameter.requires_grad for parameter in model.parameters())
        if trains and not model.training:
            model.train()
            mode = mode._replace(training=tuple(module.training for _, module in model.named_modules(remove_duplicate=False)))
        with torch.inference_mode(False):
            self._found = find(self.world, self.skeleton, self.example, self._plan, trains)
        self.plan_file = self._found.text
        self._plan = json.dumps(self._found.spec).encode()
        # The first variant fixes the shards, so it must be the one that was searched.
        self.get(mode)

    def thaw(self, names: Sequence[str], mode: Mode) -> None:
        """Plans again, since some frozen parameters now require a gradient. Each rank names those that it holds."""
        names = sorted({name for listed in self.world.gather(names) for name in listed})
        parameters = [self.skeleton.model.get_parameter(name) for name in names]
        before = [parameter.requires_grad for parameter in parameters], self._made, self.frozen
        for parameter in parameters:
            parameter.requires_grad_()
        self._made = {}
        try:
            self.get(mode)
            self.world.together(lambda: self._check_trained(names))
        except (InvalidArgument, LayoutError) as error:
            flags, self._made, self.frozen = before
            for parameter, flag in zip(parameters, flags, strict=True):
                parameter.requires_grad_(flag)
            raise InvalidArgument(f"{names[0]!r} was frozen when the module was made, and cannot be trained now: {error}") from error

    def _check_trained(self, names: Sequence[str]) -> None:
        if set(names).intersection(self.frozen):
            raise InvalidArgument("the plan file has it under frozen")

    def _make(self, mode: Mode) -> Variant:
        for (_, module), training in zip(self.skeleton.model.named_modules(remove_duplicate=False), mode.training, strict=True):
            module.training = training
        exported = self.world.together(lambda: self.skeleton.export(self.example))
        message = self.world.together(lambda: self._lower(exported, mode))
        self._check_agreement(exported, message)
        compute = (message["spec"].get("precision") or {}).get("compute")
        if compute and self.skeleton.dtype is None:
            self.skeleton.convert(dtype_from(compute))
            return self._make(mode)
        variant = self.world.together(lambda: self._variant(exported, message, mode))
        program, self.frozen = variant.runner.program, variant.runner.frozen()
        self.world.open_groups(program.groups(), program.links())
        if self._first is None:
            self._first = variant.runner
            self._plan = self._pinned(program)
            for text in program.message["warnings"] if self.world.rank == 0 else ():
                warnings.warn(f"the plan: {text}", stacklevel=5)
        return dataclasses.replace(variant, is_random=any(self.world.gather(variant.runner.is_random)))

    def _lower(self, exported: ExportedProgram, mode: Mode) -> Message:
        placeholders = [name for name in exported.graph_signature.user_inputs if isinstance(name, str)]
        tensors = [node.name for node in exported.graph.find_nodes(op="placeholder") if node.name in placeholders and holds_tensor(node)]
        gradients = [planned for planned, name in zip(tensors, self.example.tensors(), strict=True) if name in mode.input_gradients]
        message = self._lower_first_that_suits(exported, gradients)
        if message["ranks"] != self.world.size:
            raise LayoutError(
                f"the plan's mesh {message['mesh']} has {message['ranks']} rank(s), but the process group has {self.world.size}"
            )
        return message

    def _lower_first_that_suits(self, exported: ExportedProgram, gradients: Sequence[str]) -> Message:
        *better, last = self._found.plans_for(exported, self._plan) if self._found else [self._plan]
        for plan in better:
            with contextlib.suppress(InvalidArgument):
                return lower(exported, plan, self.world.rank, gradients)
        return lower(exported, last, self.world.rank, gradients)

    def _check_agreement(self, exported: ExportedProgram, message: Message) -> None:
        own = {**message["spec"], "model": fingerprint(exported), "options": repr(self.options)}
        first, *others = self.world.gather(own)
        for rank, other in enumerate(others, 1):
            differing = sorted(key for key in first.keys() | other.keys() if first.get(key) != other.get(key))
            if differing == ["model"]:
                raise InvalidArgument(f"ranks 0 and {rank} were given different models, or examples of different shapes")
            if differing:
                raise InvalidArgument(f"ranks 0 and {rank} were given different plans: they differ in {', '.join(differing)}")

    def _variant(self, exported: ExportedProgram, message: Message, mode: Mode) -> Variant:
        count, device = message["microbatches"], self.skeleton.device
        microbatches.check_global_batch(self.example, int(message["spec"].get("globalBatch") or 0))
        if mode.input_gradients and (count > 1 or len(message["pipelineRanks"]) > 1):
            raise InvalidArgument(f"microbatches or a pipeline give the inputs no gradient, but {mode.input_gradients[0]!r} requires one")
        outputs = [result for result in results_of(exported) if holds_tensor(result)]
        batched, joins = [False] * len(self.example.tensors()), [Join(dim=0)] * len(outputs)
        if count > 1:
            batched = microbatches.batched_inputs(self.example, count)
            whole, exported = exported, self.skeleton.export(microbatches.one_microbatch(self.example, batched, count))
            message = self._lower(exported, mode)
            parts = [result for result in results_of(exported) if holds_tensor(result)]
            joins = list(map(microbatches.Comparison(exported, whole, batched, count).join, parts, outputs))
        runner = Runner(self.world, RankProgram(message, self.world, device), exported, joins, self.options)
        self._check_shards(runner)
        shapes: list[tuple[int, ...] | None] = [tuple(tensor.shape) for tensor in self.example.tensors().values()]
        if self.options.local_inputs:
            local = [port.type.shape if port.type else None for port in runner.inputs]
            shapes = [(shape[0] * count, *shape[1:]) if shape and cut else shape for shape, cut in zip(local, batched, strict=True)]
        # A schedule runs the backward pass before the caller can scale the loss, which float16 needs.
        in_float16 = torch.float16 in (mode.autocast, *(parameter.dtype for parameter in self.skeleton.model.parameters()))
        return Variant(runner, Pipeline(runner, batched, not in_float16) if runner.is_pipelined else runner, shapes)

    def _pinned(self, program: RankProgram) -> bytes:
        """Returns the plan file with every weight's sharding stated, so that the model's other modes use the same shards."""
        own = {
            tensor["name"]: program.type_of(tensor["value"]).sharding
            for tensor in program.message["tensors"]
            if tensor["role"] != "constant"
        }
        if self._found:  # its patterns for the inputs do not outlast the graph that was searched
            own |= {port["name"]: program.type_of(port["value"]).sharding for port in program.message["inputs"] if port["value"]}
        shardings = {name: text for stage in self.world.gather(own) for name, text in stage.items()}
        spec = program.message["spec"]
        edits = [{"tensor": name, "tensorAttr": {"sharding": text}} for name, text in shardings.items()]
        return json.dumps({**spec, "overrides": [edit for edit in spec["overrides"] if edit["tensor"] not in shardings] + edits}).encode()

    def _check_shards(self, runner: Runner) -> None:
        if self._first is None:
            return
        held = self._first.stored_types()
        for name, own in runner.stored_types().items():
            if name not in held or held[name].held.dims != own.held.dims:
                raise LayoutError(
                    f"in this mode the plan needs other shards of {name!r} than the module has"
                    + ("; name each stage's split_before" if runner.program.stages else "")
                )
