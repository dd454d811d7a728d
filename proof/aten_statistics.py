"""ATen's ops that exchange statistics. Most kinds are run by the package's own code, which is proved with them.

Each function here returns a rank's rows, and what finishes the op from their totals.
"""

import torch
from simulator import operands, positions_of
from steps import indexes

from distattr._parallel.statistics import KINDS, Cut

SUM = 2


def run(op, args, local, rank):
    statistics = local["statistics"]
    reductions = list(statistics["reductions"])
    kind = statistics["kind"]
    if kind in KINDS:
        has_mean = "loss" in op.name() and len(reductions) > (2 if kind == "cross_entropy" else 1)
        results = yield from run_as_the_package(op, {**args, "reduction": SUM} if has_mean else args, local, rank)
        if not has_mean:
            return results
        op, kind = (lambda **_: results[0]), "mean_loss"
    rows, finish = globals()[kind](op, args, statistics)
    return finish(*(yield from rank.reduce_statistics(reductions[-1], torch.stack(rows))))


def run_as_the_package(op, args, local, rank):
    statistics = local["statistics"]
    reduced, dim = rank.type_of(operands(local["op"], "inputs")[statistics["input"]]), statistics["dims"][0]
    held = reduced["dims"][dim]["ranges"]
    positions = torch.tensor(positions_of(held, reduced["wholeShape"][dim]))
    cut = Cut(statistics["dims"], int(statistics["count"]), torch.tensor(indexes(held)), positions)
    exchanging = KINDS[statistics["kind"]](op._opname, args, cut)
    rows = next(exchanging)
    try:
        for reduction in statistics["reductions"]:
            rows = exchanging.send((yield from rank.reduce_statistics(reduction, rows)))
    except StopIteration as end:
        dtypes = [getattr(torch, rank.type_of(name)["dtype"]) for name in operands(local["op"], "outputs")]
        return [result.to(dtype) for result, dtype in zip(end.value, dtypes, strict=False)]
    raise AssertionError(f"{op} has more reductions than its program")


def mean_loss(op, args, statistics):
    result = op(**{**args, "reduction": SUM})
    loss = result[0] if isinstance(result, tuple) else result
    target = args["target"]
    if target.is_floating_point():  # probabilities, whose mean is over the samples
        weight = target.numel() / target.shape[1]
    else:
        labels = target[target != args["ignore_index"]]
        weight = len(labels) if args["weight"] is None else args["weight"][labels].sum()
    return [loss, torch.as_tensor(weight, dtype=loss.dtype)], lambda total, weights: [total / weights, weights]


def batch_norm(op, args, statistics):
    x, dims, count = args["input"], statistics["dims"], int(statistics["count"])

    def finish(total, squares):
        mean = (total / count).to(x.dtype)
        variance = (squares / count - (total / count) ** 2).to(x.dtype)
        y = torch.batch_norm(x, args["weight"], args["bias"], mean, variance, False, 0.0, args["eps"], False)
        results = [y, mean, (variance + args["eps"]).rsqrt()]
        if args.get("running_mean") is None:
            return results
        for running, new in ((args["running_mean"], mean), (args["running_var"], variance * count / (count - 1))):
            update = running.lerp if "_functional" in op.name() else running.lerp_
            results.append(update(new, args["momentum"]))
        return results

    return [x.double().sum(dims), x.double().square().sum(dims)], finish


def batch_norm_gradient(op, args, statistics):
    x, dy, dims, count = args["input"], args["grad_out"], statistics["dims"], int(statistics["count"])

    def per_channel(values):
        return values.reshape(-1, *[1] * (x.ndim - 2))

    normalised = (x - per_channel(args["save_mean"])) * per_channel(args["save_invstd"])
    bias_gradient = dy.sum(dims)
    scale_gradient = (dy * normalised).sum(dims)

    def finish(total, weighted):
        scale = args["save_invstd"] if args["weight"] is None else args["save_invstd"] * args["weight"]
        dx = (dy - per_channel(total / count) - normalised * per_channel(weighted / count)) * per_channel(scale)
        return [dx, scale_gradient, bias_gradient]

    return [bias_gradient, scale_gradient], finish


def softmax_gradient(op, args, statistics):
    dy, y, (dim,) = args["grad_output"], args["output"], statistics["dims"]
    if "log" in op.name():
        return [dy.sum(dim)], lambda total: [dy - y.exp() * total.unsqueeze(dim)]
    return [(dy * y).sum(dim)], lambda total: [y * (dy - total.unsqueeze(dim))]


def layer_norm_gradient(op, args, statistics):
    dy, dims, count = args["grad_out"], statistics["dims"], int(statistics["count"])
    normalised = (args["input"] - args["mean"]) * args["rstd"]
    scaled = dy if args["weight"] is None else dy * args["weight"]

    def over_rows(values):
        return values.reshape(-1, *values.shape[dims[0] :]).sum(0)

    def finish(total, weighted):
        total, weighted = (row.reshape(args["mean"].shape) / count for row in (total, weighted))
        return [(scaled - total - normalised * weighted) * args["rstd"], over_rows(dy * normalised), over_rows(dy)]

    return [scaled.sum(dims), (scaled * normalised).sum(dims)], finish
