"""PyTorch's OpInfo database as exported graphs: one for each entry, with a call of the op for each of its samples."""

import contextlib
import gzip
import io
import itertools
import json
import sys
import types
import unittest
import zlib
from typing import NamedTuple

import numpy as np
import torch
from torch._export.serde.serialize import serialize
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

# The database imports expecttest only for the base class of PyTorch's own test cases, which are not used here.
sys.modules.setdefault("expecttest", types.SimpleNamespace(TestCase=unittest.TestCase, ACCEPT=False))

from torch.testing._internal import common_methods_invocations as database  # noqa: E402

ENTRIES = {entry.full_name: entry for entry in database.op_db}
FOREACH_ENTRIES = {
    entry.name: entry
    for kind in ("unary", "binary", "pointwise", "reduce", "other")
    for entry in getattr(database, f"foreach_{kind}_op_db")
}
# The simulator lists every element that a rank holds.
MAX_ELEMENTS = 20_000


class Export(NamedTuple):
    """A gzipped model.json, the tensors that its graph takes, and the number of calls in it."""

    file: bytes
    tensors: list
    calls: int
    # Whether the shape of some result depends on the values.
    depends_on_data: bool


class Call:
    """A function and one sample of its arguments."""

    def __init__(self, function, sample):
        self.function = function
        arguments = ((sample.input, *sample.args), sample.kwargs)
        self.leaves, self.structure = pytree.tree_flatten(arguments, is_leaf=lambda item: isinstance(item, torch.Size))
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def run(self, tensors):
        leaves = [next(tensors) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return [leaf for leaf in pytree.tree_leaves(self.function(*args, **kwargs)) if isinstance(leaf, torch.Tensor)]

    def is_usable(self):
        return all(t.layout == torch.strided for t in self.tensors) and sum(t.numel() for t in self.tensors) <= MAX_ELEMENTS

    def can_be_cut(self):
        return any(t.numel() > 1 for t in self.tensors)


class Calls(torch.nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def forward(self, *x):
        tensors = iter(x)
        return [result for call in self.calls for result in call.run(tensors)]


def export_calls(calls):
    """Returns None if PyTorch cannot run, export or save the calls."""
    tensors = [t.detach().resolve_conj().clone(memory_format=torch.contiguous_format) for call in calls for t in call.tensors]
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            Calls(calls)(*[t.clone() for t in tensors])
            exported = torch.export.export(Calls(calls), tuple(t.clone() for t in tensors))
            model = json.loads(serialize(exported).exported_program)
    except Exception:
        return None
    for node in model["graph_module"]["graph"]["nodes"]:
        if ".embedding_bag." in node["target"]:
            # Nothing reads the outputs that have one dim, and the CPU's kernel gives them other sizes than the export.
            types = model["graph_module"]["graph"]["tensor_values"]
            node["outputs"] = [o if len(types[o["as_tensor"]["name"]]["sizes"]) == 2 else {"as_none": True} for o in node["outputs"]]
    file = gzip.compress(json.dumps(model).encode(), 1)
    constants = [exported.constants[spec.target] for spec in exported.graph_signature.input_specs if spec.target]
    return Export(file, constants + tensors, len(calls), bool(exported.range_constraints))


def choose_dtype(entry):
    supported = entry.supported_dtypes("cpu")
    return next((t for t in (torch.float64, torch.float32, torch.int64, torch.complex128) if t in supported), torch.float32)


def draw_samples(entry, limit):
    """Up to limit samples. Of those that have nothing to cut, it takes two at most, unless there are no others."""
    rng = np.random.default_rng(zlib.crc32(entry.full_name.encode()))
    torch.manual_seed(0)
    samples = []
    options = {"num_input_tensors": [4]} if entry.name in FOREACH_ENTRIES else {}
    with contextlib.suppress(Exception):  # some entries make their samples on a GPU only
        samples.extend(itertools.islice(entry.sample_inputs("cpu", choose_dtype(entry), **options), 1000))
    samples = [samples[k] for k in rng.permutation(len(samples)) if Call(None, samples[k]).is_usable()]
    large = [sample for sample in samples if Call(None, sample).can_be_cut()]
    small = [sample for sample in samples if not Call(None, sample).can_be_cut()]
    return (small[:2] + large if large else small)[:limit]


def on_a_copy(in_place):
    def run(first, *args, **kwargs):
        first = pytree.tree_map_only(torch.Tensor, torch.clone, first)
        in_place(first, *args, **kwargs)
        return first

    return run


def export(entry, limit):
    """Exports an entry on its samples, and on a few more under its other names and in place. None if no call exports.

    Calls whose shapes depend on data are left out, unless there are no others.
    """
    samples = draw_samples(entry, limit)
    calls = [Call(entry.op or entry.method_variant, sample) for sample in samples]
    if entry.inplace_variant:
        calls += [Call(on_a_copy(entry.inplace_variant), sample) for sample in samples if not sample.broadcasts_input][-2:]
    calls += [Call(alias.op, sample) for alias in entry.aliases for sample in samples[-2:]]
    if calls and (exported := export_calls(calls)) and not exported.depends_on_data:
        return exported
    alone = {call: exported for call in calls if (exported := export_calls([call]))}
    static = [call for call, exported in alone.items() if not exported.depends_on_data]
    if not static:
        return next(iter(alone.values()), None)
    return export_calls(static)._replace(depends_on_data=len(static) < len(alone))


class Dispatched(TorchDispatchMode):
    """Notes the ops on tensors that reach a tensor subclass, which is after PyTorch has taken composite ones apart."""

    def __init__(self):
        super().__init__()
        self.ops = set()

    def __torch_dispatch__(self, op, subclasses, args=(), kwargs=None):
        if any(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves((args, kwargs))):
            self.ops.add(op)
        return op(*args, **(kwargs or {}))


def dtensor_covers(entry, limit):
    """Whether DTensor has a strategy, a rule or a handler for each op that an entry's samples lead to. None of those is run."""
    dispatcher = DTensor._op_dispatcher
    propagator = dispatcher.sharding_propagator
    registered = {*propagator.op_strategy_funcs, *propagator.op_to_rules, *dispatcher._custom_op_handlers}
    calls = [Call(entry.op or entry.method_variant, sample) for sample in draw_samples(entry, limit)]
    dispatched = Dispatched()
    for call in calls:
        with contextlib.suppress(Exception), dispatched:
            call.run(iter(call.tensors))
    return dispatched.ops - {torch.ops.aten.lift_fresh.default} <= registered
