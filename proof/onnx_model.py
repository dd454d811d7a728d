"""An ONNX model under onnx's reference evaluator: whole, and op by op for the simulator."""

import collections

import numpy as np
import onnx
import onnx_statistics
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from simulator import attribute, operands

# A program does not carry the contents of these attributes, so they come from the model.
BULKY = (onnx.AttributeProto.TENSOR, onnx.AttributeProto.SPARSE_TENSOR, onnx.AttributeProto.GRAPH, onnx.AttributeProto.TYPE_PROTO)


class LRN(OpRun):
    """The evaluator's own takes the batch's size for the number of channels."""

    def _run(self, x, alpha, beta, bias, size):
        windows = [x[:, max(c - (size - 1) // 2, 0) : c + size // 2 + 1] for c in range(x.shape[1])]
        squares = np.stack([np.square(window).sum(1) for window in windows], 1)
        return ((x / (bias + alpha / size * squares) ** beta).astype(x.dtype),)


def bodies(node):
    return [a.g for a in node.attribute if a.type == onnx.AttributeProto.GRAPH]


def all_nodes(graph):
    """The nodes in the order of a program's op indexes."""
    for node in graph.node:
        yield node
        for body in bodies(node):
            yield from all_nodes(body)


def is_stored(node):
    """Whether a node is a Constant that the reader takes for an initializer, which is then no op."""
    if node.op_type != "Constant" or node.attribute[0].name != "value":
        return False
    return numpy_helper.to_array(node.attribute[0].t).nbytes > 4096


def as_array(value):
    return value if value is None or isinstance(value, list) else np.asarray(value)


def run_whole(model, feeds):
    """Returns the values that each node's output takes, those in the bodies of If and Loop included."""
    history = collections.defaultdict(list)
    followed = [body for node in all_nodes(model.graph) if node.op_type in ("If", "Loop") for body in bodies(node)]

    class Recorder(ReferenceEvaluator):
        def run(self, names, inputs, attributes=None):
            values = super().run(None, inputs, attributes, intermediate=True)
            if self.proto_ is model or self.proto_ in followed:
                for name in filter(None, (name for node in self.rt_nodes_ for name in node.output)):
                    history[name].append(as_array(values[name]))
            return [values[name] for name in names or self.output_names]

    Recorder(model, new_ops=[LRN]).run(None, feeds)
    return history


class OnnxModel:
    def __init__(self, model, feeds, file=None):
        self.file = file or model.SerializeToString()
        self.opset = next(o.version for o in model.opset_import if o.domain == "")
        self.nodes = list(all_nodes(model.graph))
        graphs = [model.graph, *(body for node in self.nodes for body in bodies(node))]
        self.given = {t.name: numpy_helper.to_array(t) for graph in graphs for t in graph.initializer} | feeds
        self.history = run_whole(model, feeds)
        if model.producer_name != "pytorch":
            self.given |= {node.output[0]: self.history[node.output[0]][0] for node in filter(is_stored, self.nodes)}
            self.nodes = [node for node in self.nodes if not is_stored(node)]
        self.results = {o.name: self.history[o.name][-1] for o in model.graph.output if o.name in self.history}
        self.written = {}
        arrays = [*self.given.values(), *(values[0] for values in self.history.values())]
        rough = any(isinstance(a, np.ndarray) and a.dtype.itemsize < 4 and a.dtype.kind in "fV" for a in arrays)
        self.tolerance = 3e-2 if rough else 1e-4

    array = tensor = staticmethod(as_array)
    run_with_statistics = staticmethod(onnx_statistics.run)

    def run(self, local, inputs, outer=None):
        op = local["op"]
        names = [f"in {k}" if value is not None else "" for k, value in enumerate(inputs)]
        outputs = [f"out {k}" if name else "" for k, name in enumerate(operands(op, "outputs"))]
        node = helper.make_node(op["type"], names, outputs)
        original = {a.name: a for a in self.nodes[local["index"]].attribute}
        node.attribute.extend(a for a in original.values() if a.type in BULKY)
        for name, value in op["attrs"].items():
            kind = original[name].type if name in original else None
            if kind not in BULKY:
                node.attribute.append(helper.make_attribute(name, attribute(value), attr_type=kind))
        feeds = {name: value for name, value in zip(names, inputs, strict=True) if name} | (outer or {})
        infos = [helper.make_empty_tensor_value_info(name) for name in feeds]
        for info, value in zip(infos, feeds.values(), strict=True):
            if isinstance(value, np.ndarray) and value.dtype.kind not in "OU":
                info.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(value.dtype)
        graph = helper.make_graph([node], "g", infos, [helper.make_empty_tensor_value_info(name) for name in outputs if name])
        results = iter(ReferenceEvaluator(graph, opsets={"": self.opset}, new_ops=[LRN]).run(None, feeds))
        return [as_array(next(results)) if name else None for name in outputs]

    def run_bodies(self, local, inputs, rank):
        blocks = {block["name"]: block for block in local["blocks"]}
        if local["op"]["type"] == "If":
            return (yield from rank.call(blocks["then_branch" if inputs[0].item() else "else_branch"], []))
        if local["op"]["type"] == "Loop":
            return (yield from loop(blocks["body"], inputs, rank))
        # Any other op has no rule, so all in its bodies is whole.
        assert all("op" in instruction for block in blocks.values() for instruction in block["instructions"])
        return self.run(local, inputs, rank.values)


def loop(body, inputs, rank):
    count, condition, *carried = inputs
    condition = np.array(True) if condition is None else condition
    rounds = []
    while condition.item() and (count is None or len(rounds) < count.item()):
        condition, *results = yield from rank.call(body, [np.array(len(rounds)), condition, *carried])
        carried, scanned = results[: len(carried)], results[len(carried) :]
        rounds.append(scanned)
    # The evaluator stacks like this, which is right only for items of one dim.
    return [*carried, *(np.vstack(values) for values in zip(*rounds, strict=True))]
