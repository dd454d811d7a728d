"""Proves the ATen rules by running PyTorch's own ops on local shards, and holds
the predicted memory and the exported spellings against the libraries themselves."""

import gzip
import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from notation import Mesh, Sharding, entries, random_sharding
from test_onnx import PLANS
from torch import nn
from torch.export.experimental import _export_forward_backward

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning")

DTYPES = {5: torch.int64, 7: torch.float32, 8: torch.float64, 12: torch.bool}
FORMATS = {1: torch.contiguous_format, 2: torch.channels_last, 4: torch.preserve_format}
# Arguments that hold the shape of the first output.
SIZES = ("size", "shape", "input_sizes")


def argument(arg, tensor):
    ((kind, value),) = arg.items()
    readers = {
        "as_tensor": lambda: tensor(value["name"]),
        "as_tensors": lambda: [tensor(t["name"]) for t in value],
        "as_optional_tensors": lambda: [argument(t, tensor) for t in value],
        "as_none": lambda: None,
        "as_float": lambda: float(value),
        "as_scalar_type": lambda: DTYPES[value],
        "as_memory_format": lambda: FORMATS[value],
        "as_layout": lambda: torch.strided,
        "as_device": lambda: torch.device("cpu"),
    }
    return readers.get(kind, lambda: value)()


def call(node, args):
    _, _, space, name, overload = node["target"].split(".")
    result = getattr(getattr(getattr(torch.ops, space), name), overload)(**args)
    return list(result) if isinstance(result, (list, tuple)) else [] if result is None else [result]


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
        data = (
            rng.integers(0, 4, shape)
            if meta["dtype"] == 5
            else np.abs(rng.normal(0, 0.2, shape))
            if "var" in name
            else rng.normal(0, 0.2, shape)
        )
        values[name] = torch.tensor(data, dtype=DTYPES[meta["dtype"]])
    return values


def step(node, values):
    results = call(node, {i["name"]: argument(i["arg"], values.get) for i in node["inputs"]})
    values.update({name: value for name, value in zip(outputs(node), results, strict=True) if name})


def masked(node, args, held):
    """Looks up the rows that this rank holds, with zeros for the others."""
    table_name = "weight" if "weight" in args else "self"
    table = args[table_name]
    indices = args.get("indices", args.get("index"))
    columns = indices if isinstance(indices, list) else [None] * (args.get("dim", 0) % table.ndim) + [indices]
    for d, column in enumerate(columns):
        if column is not None:
            table = torch.cat([table, table.new_zeros((*table.shape[:d], 1, *table.shape[d + 1 :]))], d)
            where = {index: i for i, index in enumerate(held[d])}
            columns[d] = column.clone().apply_(lambda i, where=where: where.get(i, len(where)))
    key = "indices" if "indices" in args else "index"
    return call(node, {**args, table_name: table, key: columns if isinstance(indices, list) else columns[-1]})


def run_local(node, impl, local, held, whole, shapes):
    operands = iter(t for t in local if t is not None)
    args = {i["name"]: argument(i["arg"], lambda _: next(operands)) for i in node["inputs"]}
    kind = node["target"].split(".")[3]
    if impl == "masked":
        return masked(node, args, held)
    assert impl == "default"
    args.update({name: list(shapes[0]) for name in SIZES if name in args})
    if kind in ("slice", "slice_scatter") and len(held[args.get("dim", 0)]) != whole.shape[args.get("dim", 0)]:
        bounds = slice(args.get("start"), args.get("end")).indices(whole.shape[args.get("dim", 0)])[:2]
        args["start"], args["end"] = map(int, np.searchsorted(held[args.get("dim", 0)], bounds))
    elif kind in ("split", "split_with_sizes", "chunk"):
        return list(torch.split(args["self"], [shape[args.get("dim", 0)] for shape in shapes], args.get("dim", 0)))
    elif "groups" in args and not args.get("transposed"):
        args["groups"] = args["input"].shape[1] // args["weight"].shape[1]
        args.update({"bias_sizes": [len(args["weight"])]} if args.get("bias_sizes") else {})
    elif "N" in args:
        args["N"] = len(args["input"])
    elif kind == "unflatten":
        return [args["self"].reshape(shapes[0])]
    return call(node, args)


def prove(exported, program, rng):
    """Checks every op that has a cut, and returns their types."""
    graph, mesh, cut = exported["graph_module"]["graph"], Mesh(program["meshes"][0]["axes"]), []
    values = feeds(graph, rng)
    for node, op in zip(graph["nodes"], program["ops"], strict=True):
        step(node, values)
        needs, gives, impl = entries(op, "inputs", mesh), entries(op, "outputs", mesh), op["distAttr"]["implType"]
        # An op that exchanges statistics is no local op, and an empty tensor's elements are anything.
        if not gives or impl == "global_stats" or "empty" in op["type"] or not any(s and s.is_cut for s in needs + gives):
            continue
        wholes = [values[name].numpy() if name else None for name in names([i["arg"] for i in node["inputs"]])]
        results = [values[name].numpy() if name else None for name in outputs(node)]
        scattered = [s.scatter(whole, rng) if s else [None] * len(mesh.ranks) for s, whole in zip(needs, wholes, strict=True)]
        try:
            local = []
            for i, rank in enumerate(mesh.ranks):
                expected = [s.shard(whole, rank) if s else None for s, whole in zip(gives, results, strict=True)]
                if all(e is None or e.size == 0 for e in expected):
                    local.append(expected)
                    continue
                inputs = [None if s[i] is None else torch.tensor(s[i]).contiguous() for s in scattered]
                held, first = (needs[0].indexes(wholes[0].shape, rank), wholes[0]) if needs else (None, None)
                local.append(run_local(node, impl, inputs, held, first, [np.shape(e) for e in expected]))
            for k, (sharding, whole) in enumerate(zip(gives, results, strict=True)):
                if sharding:
                    sharding.check([np.asarray(tensors[k]) for tensors in local], whole, 2e-4)
        except Exception as error:
            raise AssertionError(f"{op['type']} {[s and s.text for s in needs]} -> {[s and s.text for s in gives]}") from error
        cut.append(op["type"].split(".")[1])
    return cut


@pytest.mark.parametrize("plan", PLANS)
def test_tiny_llama_joint(plan, testdata, complete):
    path = testdata / "tiny-llama.joint.json.gz"
    program, report = complete(path, PLANS[plan])
    assert report["summary"]["opsWithoutRule"] == 0
    assert prove(json.loads(gzip.decompress(path.read_bytes())), program, np.random.default_rng(3)).count("mm") >= 40


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(4, 8, 3, padding=1), nn.BatchNorm2d(8).eval(), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, padding=1, groups=4),
            nn.GroupNorm(2, 8), nn.Hardswish(), nn.AvgPool2d(2), nn.Upsample(scale_factor=2), nn.ZeroPad2d(1), nn.AdaptiveAvgPool2d(2),
            nn.Flatten(), nn.Linear(32, 6),
        )  # fmt: skip

    def forward(self, x, labels):
        return F.cross_entropy(self.features(x), labels, reduction="sum")


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.qkv, self.out = nn.Embedding(8, 16), nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, ids, target):
        x = self.embed(ids)
        q, k, v = (t.unflatten(-1, (4, 4)).transpose(1, 2) for t in self.qkv(self.norm(x)).chunk(3, -1))
        x = x + F.gelu(self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)))
        x = torch.stack([x[:, 0], x.amax(1), torch.einsum("bsd,bsd->bd", x, x.tril().flip(1).softmax(-1))], 1)
        return F.mse_loss(x, target)


MODELS = {
    "vision": (Vision, lambda: (torch.zeros(6, 4, 8, 8), torch.zeros(6, dtype=torch.long))),
    "text": (Text, lambda: (torch.zeros(6, 8, dtype=torch.long), torch.zeros(6, 3, 16))),
}


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 16, bias=False)

    def forward(self, x):
        y = self.qkv(x)
        return (y[:, :8].unflatten(1, (4, 2)) * (y[:, 8:12] + y[:, 12:]).unsqueeze(2)).sum()


def save(exported, path):
    """Writes an archive, and returns its graph."""
    torch.export.save(exported, path)
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(next(n for n in archive.namelist() if n.endswith("models/model.json"))))


def test_the_gradient_of_a_fused_weight_stays_in_segments(complete, tmp_path):
    graph = save(_export_forward_backward(torch.export.export(Fused(), (torch.zeros(6, 8),))), tmp_path / "m.pt2")
    program, report = complete(tmp_path / "m.pt2", {"mesh": "tp=2", "shard": {"qkv.weight": "[8@tp + 4@tp + 4@tp, _]"}})
    assert [(c["kind"], c["count"]) for c in report["summary"]["collectives"]] == [("all_reduce", 1)]  # the loss
    assert prove(graph, program, np.random.default_rng(6)).count("slice_scatter") == 3


@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_other_models_under_random_shardings(name, joint, complete, tmp_path):
    module, inputs = MODELS[name]
    exported = torch.export.export(module(), inputs())
    graph = save(_export_forward_backward(exported) if joint else exported, tmp_path / "m.pt2")
    variables = complete(tmp_path / "m.pt2", {"mesh": "x=1"})[0]["vars"]
    rng, cut = np.random.default_rng(4), set()
    for mesh in ["x=2", "x=3", "x=2,y=2", "x=2,y=3"] * 6:
        chosen = [v for v in variables if rng.random() < (0.1 if v["role"] == "activation" else 0.4)]
        shard = {v["name"]: random_sharding(v.get("shape", []), Mesh(mesh), rng) for v in chosen}
        program, report = complete(tmp_path / "m.pt2", {"mesh": mesh, "shard": shard})
        assert report["summary"]["opsWithoutRule"] == 0, report["warnings"]
        cut.update(prove(graph, program, rng))
    assert len(cut) >= 10


def test_symbolic_sizes(distattrd, tmp_path):
    batch = torch.export.Dim("batch")
    model = nn.Sequential(nn.Flatten(0, 1), nn.Linear(4, 6), nn.Unflatten(0, (-1, 3)))
    torch.export.save(torch.export.export(model, (torch.zeros(2, 3, 4),), dynamic_shapes=({0: batch},)), tmp_path / "m.pt2")
    (tmp_path / "plan.yaml").write_text("mesh: dp=2\nshapes: {input: [10, 3, 4]}\nshard: {input: [dp, _, _]}")
    program = distattrd("export", tmp_path / "m.pt2", "--spec", tmp_path / "plan.yaml", "--format", "json")
    result = next(v for v in program["vars"] if v["name"] == program["outputs"][0])
    assert (result["shape"], result["distAttr"]["sharding"]) == (["10", "3", "6"], "[dp, _, _]")


def test_peak_memory(testdata, complete):
    path = testdata / "tiny-llama.joint.json.gz"
    graph = json.loads(gzip.decompress(path.read_bytes()))["graph_module"]["graph"]
    last = {name: i for i, node in enumerate(graph["nodes"]) for name in names([a["arg"] for a in node["inputs"]])}
    kept = {*names(graph["outputs"]), *names(graph["inputs"])}
    values, peak = feeds(graph, np.random.default_rng(5)), 0
    for i, node in enumerate(graph["nodes"]):
        step(node, values)
        peak = max(peak, sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in values.values()}.values()))
        values = {name: t for name, t in values.items() if name in kept or last.get(name, -1) > i}
    predicted = int(complete(path, {"mesh": "x=1", "reuse_inputs": False})[1]["summary"]["peakBytes"])
    print(f"predicted {predicted} bytes; PyTorch holds {peak}")
    assert abs(predicted - peak) <= 0.1 * peak


TORCH_SHARDS = """
import json, sys, torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore
rows, held = json.load(sys.stdin), []
for rank in range(6):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=6)
    mesh = init_device_mesh("cpu", (2, 3))
    wholes = [torch.arange(12 * int(row["shape"][1])).reshape(12, -1) for row in rows]
    tensors = [distribute_tensor(w, mesh, eval(row["sharding"]), src_data_rank=None) for w, row in zip(wholes, rows)]
    held.append([t.to_local().flatten().tolist() for t in tensors])
    dist.destroy_process_group()
print(json.dumps(held))
"""
JAX_SHARDS = """
import json, sys, jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
jax.config.update("jax_num_cpu_devices", 6)
rows, mesh = json.load(sys.stdin), Mesh(np.array(jax.devices()).reshape(2, 3), ("x", "y"))
wholes = [np.arange(12 * int(row["shape"][1])).reshape(12, -1) for row in rows]
maps = [NamedSharding(mesh, eval(row["sharding"])).devices_indices_map(w.shape) for w, row in zip(wholes, rows)]
print(json.dumps([[w[m[d]].flatten().tolist() for w, m in zip(wholes, maps)] for d in jax.devices()]))
"""
EVEN = ["[_, _]", "[x, y]", "[y, _]", "[x*y, _]", "[y*x, _]", "[_, y/x]", "[x(blocks=3)/y, _]"]


@pytest.mark.parametrize(
    ("spelling", "script", "columns", "shardings"),
    [("torch", TORCH_SHARDS, 7, [*EVEN[:5], "[_, x/y]", "[x(blocks=2), y]", "[_, y(blocks=2)]"]), ("jax", JAX_SHARDS, 6, EVEN)],
    ids=["torch", "jax"],
)
def test_exported_spellings(spelling, script, columns, shardings, distattrd, tmp_path):
    spec = {"mesh": "x=2,y=3", "tensors": {f"w{i}": f"int64[12,{columns}]" for i in range(len(shardings))}}
    (tmp_path / "plan.json").write_text(json.dumps({**spec, "shard": {f"w{i}": text for i, text in enumerate(shardings)}}))
    rows = distattrd("export", "--spec", tmp_path / "plan.json", "--format", spelling)["tensors"]
    env = {**os.environ, "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, "-c", script], input=json.dumps(rows), capture_output=True, text=True, env=env, check=True)
    whole, mesh = np.arange(12 * columns).reshape(12, columns), Mesh(spec["mesh"])
    for rank, held in enumerate(json.loads(done.stdout)):
        for tensor, text, theirs in zip(
            distattrd("plan", "--spec", tmp_path / "plan.json", "--rank", rank)["tensors"], shardings, held, strict=True
        ):
            indexes = [[i for r in dim["ranges"] for i in range(int(r["start"]), int(r["stop"]))] for dim in tensor["dims"]]
            ours = whole[np.ix_(*[np.array(i, dtype=int) for i in indexes])].flatten().tolist()
            assert ours == theirs == Sharding(text, mesh).shard(whole, mesh.ranks[rank]).flatten().tolist(), text
