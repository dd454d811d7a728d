"""A list of calls over named values, and how it runs.

Runs of plain ops become FX graphs, which are all that torch.compile sees. What communicates
stays outside them, so a compiler can neither reorder it nor make ranks differ in it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import torch
from torch import fx

F = TypeVar("F", bound=Callable[..., Any])
Values = dict[Hashable, Any]


def uncompiled(function: F) -> F:
    """Keeps torch.compile out of a function, and out of all that it calls."""
    return cast(F, torch.compiler.disable(function))


def around_compiled(function: F) -> F:
    """Keeps torch.compile out of a function, but not out of what it calls."""
    return cast(F, torch.compiler.disable(function, recursive=False))


@dataclass(frozen=True)
class Read:
    """Stands for a value in the arguments of a Plain."""

    key: Hashable


@dataclass
class Plain:
    """A call that can be part of a graph."""

    target: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    key: Hashable

    @property
    def reads(self) -> list[Hashable]:
        found: list[Hashable] = []
        fx.node.map_aggregate((tuple(self.args), self.kwargs), lambda a: found.append(a.key) if isinstance(a, Read) else None)
        return found

    @property
    def writes(self) -> list[Hashable]:
        return [self.key]


@dataclass
class Call:
    """A function from the values that it reads to a tuple of those that it writes."""

    function: Callable[..., Sequence[Any]]
    reads: Sequence[Hashable]
    writes: Sequence[Hashable]
    #: The values that nothing reads afterwards.
    frees: list[Hashable] = field(default_factory=list)


#: Ends a graph.
BREAK = Call(lambda: (), (), ())


@dataclass
class Group:
    """Items that run as one call."""

    items: Sequence[Item]
    #: Returns that call, given the group's own calls, the values that they read, and those that are needed after them.
    wrap: Callable[[Sequence[Call], Sequence[Hashable], Sequence[Hashable]], Call]

    @property
    def reads(self) -> list[Hashable]:
        return inputs_of(self.items)

    @property
    def writes(self) -> list[Hashable]:
        return list(dict.fromkeys(key for item in self.items for key in item.writes))

    def call(self, live: Collection[Hashable]) -> Call:
        writes = [key for key in self.writes if key in live]
        return self.wrap(assemble(self.items, writes), self.reads, writes)


Item = Plain | Call | Group


def inputs_of(items: Iterable[Item], results: Iterable[Hashable] = ()) -> list[Hashable]:
    """Returns the values that some items, and then a reader of their results, need from before them."""
    needed: dict[Hashable, None] = {}
    written: set[Hashable] = set()
    for item in items:
        needed.update(dict.fromkeys(key for key in item.reads if key not in written))
        written.update(item.writes)
    needed.update(dict.fromkeys(key for key in results if key not in written))
    return list(needed)


def assemble(items: Sequence[Item], results: Collection[Hashable]) -> list[Call]:
    """Returns the calls that run some items, and free every value but the results after its last use."""
    runs = [(plain, list(run)) for plain, run in itertools.groupby(items, lambda item: isinstance(item, Plain))]
    calls: list[Call] = []
    live = set(results)
    for plain, run in reversed(runs):
        made = [_graph_call(cast(list[Plain], run), live)] if plain else cast(list[Call | Group], run)
        for item in reversed(made):
            if item is BREAK:
                continue
            call = item.call(live) if isinstance(item, Group) else item
            call.frees = [key for key in dict.fromkeys([*call.reads, *call.writes]) if key not in live]
            live.difference_update(call.writes)
            live.update(call.reads)
            calls.append(call)
    return calls[::-1]


def _graph_call(run: Sequence[Plain], live: Collection[Hashable]) -> Call:
    graph, reads = fx.Graph(), inputs_of(run)
    nodes = {key: graph.placeholder(f"x{i}") for i, key in enumerate(reads)}
    for item in run:
        args, kwargs = fx.node.map_aggregate((tuple(item.args), item.kwargs), lambda a: nodes[a.key] if isinstance(a, Read) else a)
        nodes[item.key] = graph.call_function(item.target, args, kwargs)
    writes = [key for key in dict.fromkeys(item.key for item in run) if key in live]
    graph.output(tuple(nodes[key] for key in writes))
    return Call(fx.GraphModule(torch.nn.Module(), graph).forward, reads, writes)


@around_compiled
def run(calls: Sequence[Call], values: Values) -> None:
    for call in calls:
        values.update(zip(call.writes, call.function(*map(values.__getitem__, call.reads)), strict=True))
        for key in call.frees:
            del values[key]
