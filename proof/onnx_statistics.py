"""ONNX's ops that exchange statistics, by the formulas in docs/lowering.md.

Each kind is a generator. It yields the rows of each reduction in turn, is sent all ranks' total, and returns the op's results.
"""

import numpy as np
from simulator import attribute, operands, positions_of
from steps import indexes, numpy_dtype


class Op:
    def __init__(self, local, inputs, rank):
        statistics = local["statistics"]
        self.type = local["op"]["type"]
        self.attrs = {name: attribute(value) for name, value in local["op"]["attrs"].items()}
        self.x = inputs[0].astype(np.float64)
        self.others = [*inputs[1:], None, None][:2]
        self.dims = tuple(statistics["dims"])
        self.count = int(statistics["count"])
        self.reductions = len(statistics["reductions"])
        self.whole = rank.type_of(operands(local["op"], "inputs")[0])

    def spread(self, row):
        return np.expand_dims(row, self.dims)

    def held(self, dim):
        return self.whole["dims"][dim]["ranges"]


def run(local, inputs, rank):
    exchanging = globals()[local["statistics"]["kind"]](Op(local, inputs, rank))
    rows = next(exchanging)
    try:
        for reduction in local["statistics"]["reductions"]:
            rows = exchanging.send((yield from rank.reduce_statistics(reduction, np.stack(rows))))
    except StopIteration as end:
        results = zip(operands(local["op"], "outputs"), end.value, strict=False)
        return [np.asarray(value).astype(numpy_dtype(rank.type_of(name)["dtype"])) if name else None for name, value in results]
    raise AssertionError(f"{local['op']['type']} has more reductions than its program")


def shifted(op):
    (largest,) = yield [op.x.max(op.dims)]
    return op.x - op.spread(np.nan_to_num(largest, posinf=0, neginf=0))


def exponentials(op):
    x = yield from shifted(op)
    (total,) = yield [np.exp(x).sum(op.dims)]
    return [x - op.spread(np.log(total)) if op.type == "LogSoftmax" else np.exp(x) / op.spread(total)]


def normalised(op, x, variance):
    scale, bias = op.others
    inverse = op.spread((variance + op.attrs.get("epsilon", 1e-5)) ** -0.5)
    return x * inverse * scale + (0 if bias is None else bias), inverse


def moments(op):
    total, squares = yield [op.x.sum(op.dims), np.square(op.x).sum(op.dims)]
    mean = total / op.count
    y, inverse = normalised(op, op.x - op.spread(mean), squares / op.count - mean**2)
    return [y, op.spread(mean), inverse]


def mean_square(op):
    (squares,) = yield [np.square(op.x).sum(op.dims)]
    return normalised(op, op.x, squares / op.count)


def of_labels(op, x):
    """Each sample's score for its label, or 0 if that is not held, and its weight."""
    labels, weights = op.others
    counted = labels != op.attrs["ignore_index"] if "ignore_index" in op.attrs else np.ones(labels.shape, bool)
    places = positions_of(op.held(1), op.whole["wholeShape"][1])[labels * counted]
    scores = np.take_along_axis(x, np.maximum(places, 0)[:, None], 1)[:, 0]
    return scores * (places >= 0), counted * (1.0 if weights is None else weights[labels * counted])


def reduced(op, losses, weights, taken):
    """If the op has more reductions than it has taken, the last is a mean's."""
    reduction = op.attrs.get("reduction", "mean")
    total, weight = (losses * weights).sum(), weights.sum()
    if op.reductions > taken:
        total, weight = yield [total, weight]
    return [losses * weights if reduction == "none" else total if reduction == "sum" else total / weight]


def cross_entropy(op):
    x = yield from shifted(op)
    scores, weights = of_labels(op, x)
    total, scores = yield [np.exp(x).sum(1), scores]
    return (yield from reduced(op, np.log(total) - scores, weights, 2))


def label_score(op):
    scores, weights = of_labels(op, op.x)
    (scores,) = yield [scores]
    return (yield from reduced(op, -scores, weights, 1))


def mean_loss(op):
    scores, weights = of_labels(op, op.x)
    losses = np.logaddexp.reduce(op.x, 1) - scores if op.type == "SoftmaxCrossEntropyLoss" else -scores
    return (yield from reduced(op, losses, weights, 0))


def top_k(op):
    (dim,), k = op.dims, op.attrs.get("k") or op.others[0].item()
    sign = -1 if op.attrs.get("largest", 1) else 1
    x = np.moveaxis(op.x, dim, 0)
    places = np.argsort(sign * x, 0, kind="stable")[:k]
    # A rank that holds fewer than k makes up the number with elements that lose to all others.
    rows = np.empty((2, k, *x.shape[1:]))
    rows[0], rows[1] = sign * np.inf, op.count
    rows[:, : len(places)] = np.take_along_axis(x, places, 0), np.array(indexes(op.held(dim)))[places]
    gathered = yield list(np.concatenate(rows))
    by_rank = [np.split(rows, 2) for rows in np.split(gathered, len(gathered) // (2 * k))]
    values, found = (np.concatenate(part) for part in zip(*by_rank, strict=True))
    best = np.lexsort((found, sign * values), 0)[:k]
    return [np.moveaxis(np.take_along_axis(part, best, 0), 0, dim) for part in (values, found)]
