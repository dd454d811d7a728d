"""A torch.export graph under PyTorch's own ops: whole, and op by op for the simulator."""

import collections
import gzip
import io
import json
import zipfile

import aten_statistics
import ml_dtypes
import numpy as np
import torch
from simulator import attribute
from steps import indexes
from torch.utils import _pytree as pytree

from distattr._parallel.special import causal_mask

DTYPE_NAMES = "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool bfloat16"
DTYPES = {number: getattr(torch, name) for number, name in enumerate(DTYPE_NAMES.split(), 1)}
FORMATS = {1: torch.contiguous_format, 2: torch.channels_last, 3: torch.channels_last_3d, 4: torch.preserve_format}


def to_array(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.resolve_conj().resolve_neg().numpy()


def to_tensor(array):
    if array.dtype == ml_dtypes.bfloat16:
        return torch.tensor(array.view(np.int16)).view(torch.bfloat16).contiguous()
    return torch.tensor(array).contiguous()


def argument(arg, tensor):
    ((kind, value),) = arg.items()
    readers = {
        "as_tensor": lambda: tensor(value["name"]),
        "as_tensors": lambda: [tensor(t["name"]) for t in value],
        "as_optional_tensors": lambda: [argument(t, tensor) for t in value],
        "as_none": lambda: None,
        "as_float": lambda: float(value),
        "as_floats": lambda: [float(item) for item in value],
        "as_complex": lambda: complex(float(value["real"]), float(value["imag"])),
        "as_scalar_type": lambda: DTYPES[value],
        "as_memory_format": lambda: FORMATS[value],
        "as_layout": lambda: torch.strided,
        "as_device": lambda: torch.device("cpu"),
    }
    return readers.get(kind, lambda: value)()


def find_op(op_type):
    space, name, overload = op_type.removeprefix("torch.ops.").split(".")
    return getattr(getattr(getattr(torch.ops, space), name), overload)


def is_grouped(op_type, args):
    return "_grouped_mm" in op_type and args["self"].ndim == 2


def grouped_product(a, b, ends):
    """PyTorch's own refuses sizes that are no multiples of 16 bytes, as those of tiny shards are."""
    groups = [slice(start, end) for start, end in zip([0, *ends[:-1].tolist()], ends.tolist(), strict=True)]
    if b.ndim == 2:
        return torch.stack([a[:, group] @ b[group] for group in groups])
    products = [a[group] @ matrix for group, matrix in zip(groups, b, strict=True)]
    return torch.cat([*products, a.new_zeros(len(a) - groups[-1].stop, b.shape[2])])


def call(op_type, args):
    result = grouped_product(args["self"], args["mat2"], args["offs"]) if is_grouped(op_type, args) else find_op(op_type)(**args)
    if "empty" in op_type:  # its elements are anything
        result.untyped_storage().fill_(0)
    return [] if result is None else pytree.tree_leaves(result)


def names(args):
    """The tensors among some arguments, in the order of the op's operands."""
    found = [argument(a, str) if next(iter(a)) in ("as_tensor", "as_tensors", "as_optional_tensors") else [] for a in args]
    return [name for item in found for name in (item if isinstance(item, list) else [item])]


def outputs(node):
    return [name for o in node["outputs"] for name in (names([o]) or [None])] if node["outputs"] != [{"as_none": True}] else []


def feeds(graph, rng):
    values = {}
    for name in names(graph["inputs"]):
        meta = graph["tensor_values"][name]
        shape = [size["as_int"] for size in meta["sizes"]]
        data = rng.integers(0, 4, shape) if meta["dtype"] == 5 else rng.normal(0, 0.2, shape)
        values[name] = torch.tensor(np.abs(data) if "var" in name else data, dtype=DTYPES[meta["dtype"]])
    return values


def step(node, values):
    results = call(node["target"], {i["name"]: argument(i["arg"], values.get) for i in node["inputs"]})
    values.update({name: value for name, value in zip(outputs(node), results, strict=True) if name})


def chosen_body(op_type, bodies, inputs):
    return bodies[1] if op_type.endswith(".cond") and not inputs[0].item() else bodies[0]


def run_whole(graph, values, history, prefix=""):
    """Returns a graph's results, and notes each node's outputs under the names that a program gives them."""
    for node in graph["nodes"]:
        args = [i["arg"] for i in node["inputs"]]
        if bodies := [arg["as_graph"] for arg in args if "as_graph" in arg]:
            inputs = [values[name] for name in names(args)]
            body = chosen_body(node["target"], bodies, inputs)
            parameters = names(body["graph"]["inputs"])
            inner = dict(zip(parameters, inputs[len(inputs) - len(parameters) :], strict=True))
            values.update(zip(outputs(node), run_whole(body["graph"], inner, history, f"{prefix}{body['name']}."), strict=True))
        else:
            step(node, values)
        for name in filter(None, outputs(node)):
            history[prefix + name].append(to_array(values[name]).copy())
    return [values[name] for name in names(graph["outputs"])]


def read_module(file):
    """Reads an archive, or the gzipped JSON out of one."""
    if not zipfile.is_zipfile(io.BytesIO(file)):
        return json.loads(gzip.decompress(file))["graph_module"]
    with zipfile.ZipFile(io.BytesIO(file)) as archive:
        return json.loads(archive.read(next(n for n in archive.namelist() if n.endswith("models/model.json"))))["graph_module"]


def module_names(signature):
    """The names that the graph's parameters, buffers and constants have in the module."""
    specs = [spec for entry in signature["input_specs"] for spec in entry.values()]
    return {spec["arg"]["name"]: spec[key] for spec in specs for key in spec if key.endswith("_name")}


def local_arguments(op, inputs):
    """A program leaves out the arguments that are None, and spells a dtype as text."""
    remaining = iter(inputs)
    slots = {slot["name"]: [next(remaining) for _ in slot["vars"]] for slot in op["inputs"]}
    attrs = {name: attribute(value) for name, value in op["attrs"].items()}
    args = {}
    for formal in find_op(op["type"])._schema.arguments:
        name, kind = formal.name, str(formal.real_type)
        if name in slots:
            args[name] = slots.pop(name) if "List" in kind else slots.pop(name)[0]
        elif kind == "Device":
            args[name] = torch.device("cpu")
        elif name not in attrs:
            args[name] = formal.default_value
        elif "ScalarType" in kind:
            args[name] = getattr(torch, attrs.pop(name))
        elif "MemoryFormat" in kind:
            args[name] = FORMATS[attrs.pop(name)]
        else:
            args[name] = attrs.pop(name)
    assert not slots and not attrs, f"{op['type']} takes no {[*slots, *attrs]}"
    return args


class AtenModel:
    tolerance = 2e-4

    def __init__(self, file, rng, tensors=None):
        """The graph takes the given tensors, or else random ones."""
        self.file = file
        module = read_module(file)
        if tensors is None:
            values = feeds(module["graph"], rng)
        else:
            values = {name: tensor.clone() for name, tensor in zip(names(module["graph"]["inputs"]), tensors, strict=True)}
        renamed = module_names(module["signature"])
        inputs = {renamed.get(name, name): to_array(tensor) for name, tensor in values.items()}
        self.given = {name: array.copy() for name, array in inputs.items()}
        self.history = collections.defaultdict(list)
        run_whole(module["graph"], values, self.history)
        # What the inputs, parameters and buffers that are written in place hold at the end.
        self.written = {name: array for name, array in inputs.items() if array.tobytes() != self.given[name].tobytes()}
        self.results = {name: to_array(values[name]) for name in names(module["graph"]["outputs"])}

    array = staticmethod(to_array)
    tensor = staticmethod(to_tensor)

    def run(self, local, inputs):
        if "randomStream" in local:
            torch.manual_seed(1000 * local["index"] + int(local["randomStream"]))
        versions = [t._version if t is not None else 0 for t in inputs]
        args = local_arguments(local["op"], inputs)
        if "causalRows" in local:
            places = torch.tensor(indexes(local["causalRows"]["ranges"]))
            args.update(is_causal=False, attn_mask=causal_mask(places, args["query"], args["key"], args["attn_mask"]))
        results = call(local["op"]["type"], args)
        changed = any(t is not None and t._version != version for t, version in zip(inputs, versions, strict=True))
        assert not changed or local["writes"], f"{local['op']['type']} writes into an input, and the program does not say so"
        return results

    def run_bodies(self, local, inputs, rank):
        return (yield from rank.call(chosen_body(local["op"]["type"], local["blocks"], inputs), []))

    def run_with_statistics(self, local, inputs, rank):
        op = local["op"]
        return (yield from aten_statistics.run(find_op(op["type"]), local_arguments(op, inputs), local, rank))
