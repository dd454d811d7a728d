"""The steps of a route, on numpy arrays, and the network between the ranks that take them."""

import copy
import math
import re
from typing import NamedTuple

import ml_dtypes  # noqa: F401 - it gives numpy the narrow types
import numpy as np

REDUCTIONS = {"sum": np.sum, "avg": np.mean, "max": np.max, "min": np.min, "product": np.prod, "any": np.any, "all": np.all}


class Call(NamedTuple):
    """What a rank waits in. It meets only a peer's call that has the same label."""

    label: tuple
    outgoing: dict
    sources: set


def sizes(values):
    return tuple(int(size) for size in values)


def indexes(ranges):
    return np.array([i for r in ranges for i in range(int(r["start"]), int(r["stop"]))], dtype=np.int64)


def places(pieces):
    """Each peer's piece, as an index into a local tensor."""
    return {p["peer"]: np.ix_(*[indexes(dim["ranges"]) for dim in p["dims"]]) or ... for p in pieces}


def numpy_dtype(name):
    return np.dtype({"string": object, "float4_e2m1": "float4_e2m1fn", "float8_e8m0": "float8_e8m0fnu"}.get(name, name))


def bytes_of(dtype, elements):
    bits = {"bool": 8, "string": 0}.get(dtype)
    if bits is None:
        bits = int(re.search(r"\d+", dtype)[0])
    return math.ceil(bits * elements / 8)


def combine(reduce, terms):
    """Floats are combined in float64, so that the order of the terms does not matter."""
    stacked = np.stack(terms)
    if stacked.dtype.kind in "fV":
        stacked = stacked.astype(np.float64)
    return np.asarray(REDUCTIONS[reduce](stacked, axis=0)).astype(terms[0].dtype)


def exchange(step, rank, outgoing, sources):
    """Returns the piece from each source. All of a group take part, even those that have no piece."""
    group = step["group"]
    label = (step["kind"], tuple(group), step["reduce"], step["dtype"])
    if group:
        assert rank in group and set(outgoing) | set(sources) <= set(group), f"rank {rank}'s {label} reaches outside its group"
    got = yield Call(label, {**dict.fromkeys(group), **outgoing}, {*group, *sources})
    got = {peer: piece for peer, piece in got.items() if piece is not None}
    assert set(got) == set(sources), f"rank {rank}'s {label} has pieces from {sorted(got)}, not from {sorted(sources)}"
    return got


def swap(group, rank, pieces):
    """Returns what each rank of a group has for this one."""
    return (yield Call(("swap", tuple(group)), dict(pieces), set(group)))


def all_reduce(step, rank, tensor):
    group = step["group"]
    part = places(step["receives"]).get(rank, ...)
    terms = yield from exchange(step, rank, dict.fromkeys(group, tensor[part]), group)
    ring = 2 * bytes_of(step["dtype"], tensor[part].size) * (len(group) - 1) / len(group)
    assert "away" in step or abs(int(step["recvBytes"]) - ring) < 2, f"a ring gives rank {rank} {ring} bytes in {step}"
    result = tensor.copy()
    result[part] = combine(step["reduce"], [terms[peer] for peer in group])
    return result


def assemble(step, pieces, targets, dtype):
    """Lays pieces into a step's result. Only a reduction may fill an element twice, and only to_partial may leave one out."""
    shape = sizes(step["shape"])
    result = np.full(shape, step["number"], dtype)
    filled = np.zeros(shape, dtype=int)
    layers = []
    for peer, target in targets.items():
        assert pieces[peer].shape == result[target].shape, f"the piece from rank {peer} does not fit {step}"
        result[target] = pieces[peer]
        filled[target] += 1
        layers.append(result.copy())
    if step["kind"] == "reduce_scatter":
        assert (filled == len(step["group"])).all(), f"terms are missing in {step}"
        return combine(step["reduce"], layers) if layers else result
    assert step["kind"] == "to_partial" or (filled == 1).all(), f"the pieces do not tile the result of {step}"
    return result


def take_step(step, rank, tensor, has_result):
    """A generator of calls that returns the step's result. tensor is None on a rank that only receives."""
    if step["kind"] == "copy":
        return tensor.copy()
    if step["kind"] == "all_reduce":
        return (yield from all_reduce(step, rank, tensor))
    outgoing = {peer: tensor if place is ... else tensor[place] for peer, place in places(step["sends"]).items()}
    targets = places(step["receives"])
    pieces = yield from exchange(step, rank, outgoing, targets)
    if not has_result:
        assert not pieces and step["recvBytes"] == "0", f"rank {rank} has no use for what it receives in {step}"
        return None
    if -1 in sizes(step["shape"]):
        (whole,) = pieces.values()
        return copy.copy(whole)
    received = sum(bytes_of(step["dtype"], piece.size) for peer, piece in pieces.items() if peer != rank)
    assert "away" in step or received == int(step["recvBytes"]), f"rank {rank} receives {received} bytes in {step}"
    return assemble(step, pieces, targets, numpy_dtype(step["dtype"]) if tensor is None else tensor.dtype)


def run_together(generators):
    """Runs each rank's generator of calls, and returns what they return.

    Nothing is buffered: a call ends once the rank has all its pieces, and its peers have taken theirs.
    """
    calls, inboxes, results = {}, {}, {}

    def resume(rank, got):
        calls.pop(rank, None)
        inboxes[rank] = {}
        try:
            calls[rank] = generators[rank].send(got)
        except StopIteration as stop:
            results[rank] = stop.value

    for rank in generators:
        resume(rank, None)
    while calls:
        for rank, call in calls.items():
            for peer in call.sources - inboxes[rank].keys():
                if peer in calls and calls[peer].label == call.label and rank in calls[peer].outgoing:
                    inboxes[rank][peer] = calls[peer].outgoing.pop(rank)
        done = [rank for rank, call in calls.items() if not call.outgoing and inboxes[rank].keys() == call.sources]
        assert done, f"these calls do not meet: { {rank: call.label for rank, call in calls.items()} }"
        for rank in done:
            resume(rank, inboxes[rank])
    return results
