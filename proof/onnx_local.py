"""Runs an ONNX node on one rank's local tensors, as its impl_type says."""

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator


def attribute(node, name, default=None):
    return next((onnx.helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def evaluate(node, opset, inputs, changes=None):
    """Runs a node with some attributes changed or, if None, removed."""
    changes = changes or {}
    names = [f"in{k}" if value is not None else "" for k, value in enumerate(inputs)]
    copy = onnx.helper.make_node(node.op_type, names, node.output, **{k: v for k, v in changes.items() if v is not None})
    copy.attribute.extend(a for a in node.attribute if a.name not in changes)
    feeds = {name: value for name, value in zip(names, inputs, strict=True) if name}
    infos = [onnx.helper.make_empty_tensor_value_info(name) for name in feeds]
    for info, value in zip(infos, feeds.values(), strict=True):
        if isinstance(value, np.ndarray) and value.dtype.kind not in "OU":
            info.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
    graph = onnx.helper.make_graph([copy], "g", infos, [onnx.helper.make_empty_tensor_value_info(n) for n in node.output if n])
    results = iter(ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds))
    return [next(results) if name else None for name in node.output]


def int64(values):
    return np.array(values, dtype=np.int64)


def masked(node, opset, inputs, held, whole):
    """Looks up the rows that this rank holds, with zeros for the others."""
    table, indices = inputs
    single = node.op_type == "Gather"
    first = attribute(node, "axis", 0) % table.ndim if single else attribute(node, "batch_dims", 0)
    columns = [indices] if single else list(np.moveaxis(indices, -1, 0))
    for d, column in enumerate(columns, first):
        table = np.concatenate([table, np.zeros_like(table, shape=(*table.shape[:d], 1, *table.shape[d + 1 :]))], d)
        where = np.full(whole.shape[d], len(held[d]))
        where[held[d]] = range(len(held[d]))
        columns[d - first] = where[column]
    return evaluate(node, opset, [table, np.asarray(columns[0]) if single else np.stack(columns, -1)])


def run(node, opset, impl, inputs, wholes, held, shapes):
    """held lists the first input's indexes on this rank, and shapes the outputs' local shapes."""
    kind, inputs, changes = node.op_type, list(inputs), {}
    if impl == "masked":
        return masked(node, opset, inputs, held, wholes[0])
    if impl == "global_shape":
        return evaluate(node, opset, [np.empty(wholes[0].shape)])
    assert impl == "default"
    if kind == "Reshape":
        inputs[1], changes = int64(shapes[0]), {"allowzero": 1} if opset >= 14 else {}
    elif kind in ("Expand", "ConstantOfShape"):
        inputs[-1] = int64(shapes[0])
    elif kind == "Split":
        sizes = [shape[attribute(node, "axis", 0)] for shape in shapes]
        inputs, changes = ([inputs[0], int64(sizes)], {"num_outputs": None}) if opset >= 13 else (inputs, {"split": sizes})
    elif kind == "Slice" and opset >= 10:
        starts, ends = inputs[1].copy(), inputs[2].copy()
        for i, axis in enumerate(inputs[3] if len(inputs) > 3 and inputs[3] is not None else range(len(starts))):
            size = wholes[0].shape[axis]
            if len(held[axis]) != size:
                bounds = slice(starts[i], ends[i]).indices(size)[:2]
                starts[i], ends[i] = np.searchsorted(held[axis], bounds)
        inputs[1:3] = starts, ends
    elif kind == "Resize" and len(inputs) > 3 and attribute(node, "keep_aspect_ratio_policy", b"stretch") == b"stretch":
        inputs[3] = int64([shapes[0][axis] for axis in attribute(node, "axes", range(len(shapes[0])))])
    elif kind in ("Conv", "ConvTranspose"):
        changes["group"] = (inputs[0].shape if kind == "Conv" else shapes[0])[1] // inputs[1].shape[1]
    elif kind in ("Attention", "RotaryEmbedding") and inputs[0].ndim == 3:
        for name, k in (("q_num_heads", 0), ("kv_num_heads", 1), ("num_heads", 0)):
            if attribute(node, name):
                changes[name] = attribute(node, name) * inputs[k].shape[2] // wholes[k].shape[2]
    return evaluate(node, opset, inputs, changes)
