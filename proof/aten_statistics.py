"""ATen's ops that exchange statistics. Each function returns a rank's rows, and what finishes the op from their totals."""

import torch

SUM = 2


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
