"""Runs an op that exchanges statistics, or whose mean is weighed between microbatches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch._ops import OpOverload

from .._errors import LayoutError
from . import special, statistics
from .moves import Frame, Move, move_all
from .pieces import Message, indexes
from .program import RankProgram

#: How many reductions a loss makes over its classes. If it has one more, that is for a mean over samples which are cut too.
_OVER_CLASSES = {"cross_entropy": 2, "label_score": 1}


def function_of(
    program: RankProgram, local: Message, target: OpOverload[..., Any], name: str, weighed: bool
) -> Callable[[Frame, Mapping[str, Any]], Any]:
    """Returns what runs an op on its arguments. `name` is its node's, and `weighed` marks a mean loss under microbatches."""
    described = local.get("statistics") or {"kind": "mean_loss", "reductions": []}
    kind, returns = described["kind"], len(target._schema.returns)
    routes = [(program.routes[reduction["route"]], reduction["differentiated"]) for reduction in described["reductions"]]
    moves = [Move(route, route if differentiated else ()) for route, differentiated in routes]
    if kind == "mean_loss":
        return lambda frame, arguments: special.mean_loss(target, name, moves[0] if moves else None, weighed, frame, arguments)
    if kind == "batch_norm" and returns <= 3:
        return lambda frame, arguments: special.batch_norm(moves[0], int(described["count"]), returns, arguments)
    if kind not in statistics.KINDS:
        raise LayoutError(f"{target} cannot be run with its statistics cut; keep the dims {described['dims']} of its input whole")

    operands, outputs = ([var for slot in local["op"][side] for var in slot["vars"]] for side in ("inputs", "outputs"))
    reduced, dim = program.type_of(operands[described["input"]]), described["dims"][0]
    held = reduced.held.dims[dim]
    positions = special.positions(reduced.whole_shape[dim], held, program.device)
    cut = statistics.Cut(described["dims"], int(described["count"]), indexes(held, program.device), positions)
    dtypes = [program.type_of(output).dtype for output in outputs]

    def run(**arguments: Any) -> Any:
        results = _exchange(statistics.KINDS[kind](target._opname, arguments, cut), iter(moves))
        typed = tuple(result.to(dtype) for result, dtype in zip(results, dtypes, strict=False))
        return typed if returns > 1 else typed[0]

    over_samples = len(moves) > _OVER_CLASSES.get(kind, len(moves))
    if over_samples or weighed:
        return lambda frame, arguments: special.mean_loss(run, name, moves[-1] if over_samples else None, weighed, frame, arguments)
    return lambda frame, arguments: run(**arguments)


def _exchange(op: statistics.Exchanging, moves: Iterator[Move]) -> Any:
    rows = next(op)
    while True:
        (total,) = move_all([next(moves)], rows)
        try:
            rows = op.send(total)
        except StopIteration as end:
            return end.value
