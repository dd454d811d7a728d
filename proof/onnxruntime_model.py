"""One op under onnxruntime's own kernels: whole, and on each rank's shards for the simulator."""

import numpy as np
import onnx_statistics
import onnxruntime
from onnx import helper
from simulator import attribute, operands

DOMAIN = "com.microsoft"
OPSETS = [helper.make_opsetid("", 21), helper.make_opsetid(DOMAIN, 1)]


def one_op(op_type, inputs, outputs, attrs, constants=()):
    """A model of one op, and its feeds. An input is None if it is omitted, and an output's name empty."""
    names = [f"in{k}" if value is not None else "" for k, value in enumerate(inputs)]
    domain, _, name = op_type.rpartition(".")
    node = helper.make_node(name, names, outputs, domain=domain, **attrs)
    feeds = {name: np.array(value, order="C") for name, value in zip(names, inputs, strict=True) if name}
    types = {name: helper.np_dtype_to_tensor_dtype(value.dtype) for name, value in feeds.items()}
    stored = [helper.make_tensor(name, types[name], feeds[name].shape, feeds.pop(name).flatten()) for name in constants]
    infos = [helper.make_tensor_value_info(name, types[name], value.shape) for name, value in feeds.items()]
    graph = helper.make_graph([node], "g", infos, [helper.make_empty_tensor_value_info(name) for name in outputs if name], stored)
    return helper.make_model(graph, opset_imports=OPSETS, ir_version=10), feeds


def evaluate(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


class RuntimeOp:
    """It declares no output's type, so the rule has to give them. One or two integers are a constant."""

    tolerance = 1e-4
    array = tensor = staticmethod(np.asarray)
    run_with_statistics = staticmethod(onnx_statistics.run)

    def __init__(self, op_type, inputs, outputs="y", **attrs):
        self.op_type = op_type
        self.given = {f"in{k}": value for k, value in enumerate(inputs) if value is not None}
        constants = [name for name, value in self.given.items() if value.dtype.kind == "i" and value.size <= 2]
        model, self.feeds = one_op(op_type, inputs, outputs.split(","), attrs, constants)
        self.file = model.SerializeToString()
        self.results = dict(zip(filter(None, outputs.split(",")), evaluate(model, self.feeds), strict=True))
        self.history = {name: [value] for name, value in self.results.items()}
        self.written = {}

    def run(self, local, inputs):
        op = local["op"]
        outputs = [f"out{k}" if name else "" for k, name in enumerate(operands(op, "outputs"))]
        attrs = {name: attribute(value) for name, value in op["attrs"].items()}
        results = iter(evaluate(*one_op(op["type"], inputs, outputs, attrs)))
        return [next(results) if name else None for name in outputs]
