"""Gets a rank's program from the command."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import torch
from torch.export import ExportedProgram

from .. import _model
from .._command import ask
from .._errors import InvalidArgument
from .moves import Move
from .pieces import LocalType, Message
from .steps import Step
from .world import World

#: The command's complaint about a pattern that ends in an op's number, such as view_9 or index_{2,5}.
_NUMBERED_PATTERN = re.compile(r'pattern "[^"]*_\{?\d[\d.,{}]*"(?: matches no tensor|, on tensor)')


def lower(exported: ExportedProgram, plan: bytes, rank: int, input_gradients: Sequence[str]) -> Message:
    """Plans a graph, and returns one rank's program."""
    gradients = [f"--input-gradient={name}" for name in input_gradients]
    files = {"plan": plan, "model.pt2": _model.packed(exported)}
    try:
        return ask(["lower", "model.pt2", "--spec=plan", f"--rank={rank}", "--backward", *gradients], files)
    except InvalidArgument as error:
        if not _NUMBERED_PATTERN.search(str(error)):
            raise
        raise InvalidArgument(
            f"{error}. Each graph numbers its activations in its own way. If the plan was found for another, such as "
            "another mode's, take the numbered names out of shard, or search for this model with search=True"
        ) from None


class RankProgram:
    """The message, with its types and routes read."""

    def __init__(self, message: Message, world: World, device: torch.device) -> None:
        self.message, self.world, self.device = message, world, device
        self.values: dict[str, Message] = {value["name"]: value for value in message["values"]}
        self.types = [LocalType.of(own) for own in message["types"]]
        self.routes = [[Step(step, world, device) for step in route["steps"]] for route in message["routes"]]
        #: Whether the parameters and inputs are converted to the plan file's dtype for computing.
        self.is_converted = bool((message["spec"].get("precision") or {}).get("compute"))
        #: This rank's counterpart in each stage. It is empty without a pipeline of several stages.
        self.stages: list[int] = message["pipelineRanks"] if len(message["pipelineRanks"]) > 1 else []

    def type_of(self, value: str) -> LocalType:
        own: LocalType = self.types[self.values[value]["type"]]
        return own

    def move(self, message: Message) -> Move:
        return Move.of(message, self.routes)

    def links(self) -> list[tuple[int, int]]:
        """Returns the sender and the receiver of each message that this rank sends to another stage."""
        sends = [step for route in self.routes for step in route if step.kind == "send"]
        return [(self.message["rank"], peer) for step in sends for peer in step.sends if peer != self.message["rank"]]

    def groups(self) -> list[tuple[int, ...]]:
        """Returns the ranks of each group that the program needs."""
        groups = [step.group for route in self.routes for step in route if step.group]
        groups += _routing_groups(self.message["instructions"])
        return [*groups, tuple(sorted(self.stages))] if self.stages else groups


def _routing_groups(instructions: Sequence[Message]) -> Iterator[tuple[int, ...]]:
    for instruction in instructions:
        if instruction.get("routing"):
            yield tuple(sorted(instruction["routing"]["group"]))
        for block in (instruction.get("op") or {}).get("blocks", ()):
            yield from _routing_groups(block["instructions"])
