"""Holds the reading of symbolic sizes, the predicted memory and the exported spellings against the libraries themselves."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from aten_model import feeds, names, read_module, step
from notation import Mesh, Sharding
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning")


def test_symbolic_sizes(distattrd, tmp_path):
    batch = torch.export.Dim("batch")
    model = nn.Sequential(nn.Flatten(0, 1), nn.Linear(4, 6), nn.Unflatten(0, (-1, 3)))
    torch.export.save(torch.export.export(model, (torch.zeros(2, 3, 4),), dynamic_shapes=({0: batch},)), tmp_path / "m.pt2")
    (tmp_path / "plan.yaml").write_text("mesh: dp=2\nshapes: {input: [10, 3, 4]}\nshard: {input: [dp, _, _]}")
    program = distattrd("export", tmp_path / "m.pt2", "--spec", tmp_path / "plan.yaml", "--format", "json")
    result = next(v for v in program["vars"] if v["name"] == program["outputs"][0])
    assert (result["shape"], result["distAttr"]["sharding"]) == (["10", "3", "6"], "[dp, _, _]")


def test_peak_memory(testdata, distattrd, tmp_path):
    path = testdata / "tiny-llama.joint.json.gz"
    graph = read_module(path.read_bytes())["graph"]
    last = {name: i for i, node in enumerate(graph["nodes"]) for name in names([a["arg"] for a in node["inputs"]])}
    kept = {*names(graph["outputs"]), *names(graph["inputs"])}
    values, peak = feeds(graph, np.random.default_rng(5)), 0
    for i, node in enumerate(graph["nodes"]):
        step(node, values)
        peak = max(peak, sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in values.values()}.values()))
        values = {name: t for name, t in values.items() if name in kept or last.get(name, -1) > i}
    (tmp_path / "plan.yaml").write_text("mesh: x=1\nreuse_inputs: false")
    predicted = int(distattrd("plan", path, "--spec", tmp_path / "plan.yaml")["summary"]["peakBytes"])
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
