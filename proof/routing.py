"""The instructions of routed experts, for the simulator. Rows are listed one by one, as docs/lowering.md describes them."""

import numpy as np
from steps import indexes, swap


def route(message, rank, key):
    """Returns where the rows of each of the rank's experts end, and the routing."""
    experts = int(message["experts"])
    ids = [int((key <= row).sum()) for row in range(int(message["rows"]))] if message["sorted"] else [int(e) % experts for e in key]
    owners = {int(e): peer for peer, held in zip(message["group"], message["held"], strict=True) for e in indexes(held["ranges"])}
    leaving = {peer: [row for row, e in enumerate(ids) if owners[min(e, experts - 1)] == peer] for peer in message["group"]}
    theirs = yield from swap(message["group"], rank, {peer: [ids[row] for row in own] for peer, own in leaving.items()})
    arriving = sorted((e, message["group"].index(peer), peer, place) for peer, listed in theirs.items() for place, e in enumerate(listed))
    ends = [sum(e <= own for e, *_ in arriving) for own in sorted(e for e, peer in owners.items() if peer == rank)]
    return np.array(ends), (message["group"], leaving, [(peer, place) for *_, peer, place in arriving])


def exchange(message, rank, routing, array):
    group, leaving, arriving = routing
    rows = np.moveaxis(array, message["dim"], 0)
    if message["home"]:
        pieces = {peer: {place: row for (source, place), row in zip(arriving, rows, strict=True) if source == peer} for peer in group}
        theirs = yield from swap(group, rank, pieces)
        by_row = {row: theirs[peer][place] for peer, own in leaving.items() for place, row in enumerate(own)}
        result = [by_row[row] for row in range(len(by_row))]
    else:
        theirs = yield from swap(group, rank, {peer: rows[own] for peer, own in leaving.items()})
        result = [theirs[peer][place] for peer, place in arriving]
    result = np.array(result, array.dtype).reshape(len(result), *rows.shape[1:])
    return np.moveaxis(result, 0, message["dim"])


def stretched(step, dim, rows):
    """Returns a step for a tensor that has so many rows along a dim."""

    def piece(old):
        return {**old, "dims": [{"ranges": [{"start": 0, "stop": rows}]} if d == dim else ranges for d, ranges in enumerate(old["dims"])]}

    shape = [rows if d == dim else size for d, size in enumerate(step["shape"])]
    return {**step, "shape": shape, "sends": list(map(piece, step["sends"])), "receives": list(map(piece, step["receives"])), "away": True}
