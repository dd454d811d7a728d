"""Real processes over gloo. Starting them is slow, so each test has several parts."""

import contextlib
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from tensors import counting, shard_of
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import distattr


@contextlib.contextmanager
def traffic():
    """Yields a list that gets the bytes sent and received by each round."""
    rounds, real = [], dist.batch_isend_irecv

    def count(ops):
        rounds.append([sum(op.tensor.nbytes for op in ops if op.op is kind) for kind in (dist.isend, dist.irecv)])
        return real(ops)

    with mock.patch.object(dist, "batch_isend_irecv", count):
        yield rounds


def hand_over(rank):
    example = runpy.run_path(Path(__file__).parents[2] / "examples/handover/handover.py")
    whole, want = example["make_model"]().state_dict(), {}
    if rank >= 4:
        want["vocab"] = whole["embed.weight"].chunk(2)[rank - 4].bfloat16()
        for i in range(2):
            want[f"layers.{i}.qkv"] = torch.cat([whole[f"blocks.{i}.{x}_proj.weight"].chunk(2)[rank - 4] for x in "qkv"]).bfloat16()
            want[f"layers.{i}.out"] = whole[f"blocks.{i}.o_proj.weight"].chunk(2, 1)[rank - 4].bfloat16()
            want[f"layers.{i}.scale"] = whole[f"blocks.{i}.norm.weight"]
    needed = sum(t.nbytes for t in want.values())
    with traffic() as rounds:
        torch.testing.assert_close(example["hand_over"](), want, rtol=0, atol=0)
    # Every element is right, so with no byte to spare none came twice.
    assert sum(received for _, received in rounds) == needed

    state = {n: shard_of(whole[n], v) for n, v in distattr.Client().rank("trainer", rank).tensors.items()} if rank < 4 else None
    out = {name: torch.full_like(t, torch.nan) for name, t in want.items()}
    with traffic() as rounds:
        assert all(t is out[name] for name, t in distattr.reshard(state, "trainer", "engine", out, max_scratch=100).items())
    torch.testing.assert_close(out, want, rtol=0, atol=0)
    assert sum(received for _, received in rounds) == needed and max(map(sum, rounds)) <= 100

    with traffic() as rounds:
        broken = state and {name: t for name, t in state.items() if rank != 2 or name != "embed.weight"}
        with pytest.raises(distattr.LayoutError, match="state has no tensor 'embed.weight'"):
            distattr.reshard(broken, "trainer", "engine", out)
        with pytest.raises(distattr.InvalidArgument, match=r"has shape \[25 12\], but its source .* has shape \[24 12\]"):
            distattr.reshard(state, "trainer", "uncovered")
        with pytest.raises(distattr.NotFound):
            distattr.reshard(state, "trainer", "absent")
        with pytest.raises(distattr.LayoutError, match="max_scratch"):
            distattr.reshard(state, "trainer", "engine", max_scratch=1)
    assert not rounds


def test_fsdp_trainers_hand_over_to_an_engine(client, spawn):
    sources = {"w": {"concat": ["blocks.0.{q,k,v}_proj.weight"]}}
    client.push("uncovered", plan={"mesh": "tp=2", "process_ids": "4-5", "tensors": {"w": "float32[25,12]"}, "sources": sources})
    spawn(6, hand_over)


def gathered(name, state, wholes):
    """Publishes a state dict, moves it to a layout in which all ranks hold everything, and compares."""
    source = distattr.publish(name, state)
    target = distattr.publish(name + "-whole", {key: torch.zeros_like(t) for key, t in wholes.items()})
    for cap in 1 << 20, 256:
        torch.testing.assert_close(distattr.reshard(state, source, target, max_scratch=cap), wholes, rtol=0, atol=0)


def publishing(rank, mesh):
    whole = counting(10, 7)
    state = {
        str(i): distribute_tensor(whole, mesh, placements, src_data_rank=None)
        for i, placements in enumerate(
            [[Shard(0), Shard(0)], [Shard(1), Shard(0)], [Replicate(), Shard(-1)], [Replicate(), _StridedShard(0, split_factor=3)]]
        )
    }
    state["plain"], state["submesh"] = whole, distribute_tensor(whole, mesh["tp"], [Shard(1)], src_data_rank=None)
    wholes = dict.fromkeys(state, whole)
    state["scalar"] = wholes["scalar"] = torch.tensor(3)
    for op, want in ("sum", 10), ("avg", 2.5), ("max", 4):
        state[op], wholes[op] = DTensor.from_local(whole * (rank + 1), mesh, [Partial(op), Partial(op)]), whole * want
    gathered("mixed", state, wholes)

    # Under FSDP2 over tensor parallelism, the label of an uneven weight may misdescribe the data.
    for rows in range(4, 14, 2):
        layer, whole = nn.Linear(3, rows, bias=False), counting(rows, 3)
        layer.weight = nn.Parameter(distribute_tensor(whole, mesh["tp"], [Shard(0)], src_data_rank=None))
        fully_shard(layer, mesh=mesh["dp"])
        gathered("fsdp-tp", layer.state_dict(), {"weight": whole})

    with pytest.raises(distattr.LayoutError, match="do not ascend"):
        unsorted = DeviceMesh("cpu", [2, 0, 3, 1])
        distattr.publish("refused", {"w": distribute_tensor(counting(8), unsorted, [Shard(0)], src_data_rank=None)})
    with pytest.raises(distattr.LayoutError, match="local shapes are not those"):
        local = torch.zeros([3, 2][rank % 2])
        distattr.publish("refused", {"w": DTensor.from_local(local, mesh["tp"], [Shard(0)], shape=(6,), stride=(1,))})
    with pytest.raises(distattr.LayoutError, match="differs between ranks"):
        distattr.publish("refused", {"w": torch.full((4,), rank)})
    square = {"w": distribute_tensor(counting(4, 4), mesh, [Shard(0), Shard(1)], src_data_rank=None)}
    turned = {"w": distribute_tensor(counting(4, 4), mesh, [Shard(1), Shard(0)], src_data_rank=None)}
    a, b = distattr.publish("square", square), distattr.publish("turned", turned)
    with pytest.raises(distattr.LayoutError, match="but the plan has"):
        distattr.reshard(turned, a, b)
    with pytest.raises(distattr.LayoutError, match="shares memory"):
        distattr.reshard(square, a, b, {"w": square["w"].to_local()})
    distattr.reshard(square, a, a, square)


def sharing(rank, mesh):
    client = distattr.Client()
    model = nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 3, bias=False))
    model[1].weight = model[0].weight
    fully_shard(model, mesh=init_device_mesh("cpu", (4,)))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.tensor([1])).sum().backward()
    optimizer.step()
    tensors = client.rank(distattr.publish("fsdp-tied", {"model": model, "optim": optimizer}), rank).tensors
    assert tensors["model.0.weight"].aliases == ("model.1.weight",) and "model.1.weight" not in tensors
    assert tensors["optim.state.0.exp_avg"].ranges == tensors["model.0.weight"].ranges

    # Names that share memory on some ranks only are not one weight.
    first = torch.ones(2)
    ref = distattr.publish("half-tied", {"a": first, "b": first if rank else first.clone()})
    assert list(client.rank(ref, rank).tensors) == ["a", "b"]


def float4(rank, mesh):
    pairs, paired = counting(3, 5).to(torch.uint8), torch.float4_e2m1fn_x2
    state = {}
    for name, placements in {"rows": [Shard(0), Replicate()], "columns": [Replicate(), Shard(1)], "twice": [Shard(1), Shard(1)]}.items():
        local = distribute_tensor(pairs, mesh, placements, src_data_rank=None).to_local().contiguous().view(paired)
        state[name] = DTensor.from_local(local, mesh, placements, shape=pairs.shape, stride=pairs.stride())
    source = distattr.publish("float4-cut", state)
    assert distattr.Client().rank(source, 1).tensors["columns"].ranges == (((0, 3),), ((6, 10),))
    target = distattr.publish("float4-whole", {name: pairs.clone().view(paired) for name in state})
    for cap in 1 << 20, 8:
        result = distattr.reshard(state, source, target, max_scratch=cap)
        assert all(result[name].dtype == paired and torch.equal(result[name].view(torch.uint8), pairs) for name in state)


def reducing(rank, mesh):
    def partial(op, dtype, value=1):
        return DTensor.from_local(torch.full((4,), value).to(dtype), mesh, [Partial(op), Partial(op)])

    refused = [
        ("sum", torch.float8_e4m3fn, "too narrow"),
        ("max", torch.float8_e5m2, "too narrow"),
        ("avg", torch.int32, "cannot hold an average"),
        ("avg", torch.bool, "cannot hold an average"),
        ("max", torch.complex64, "PyTorch cannot turn a partial max"),
        ("sum", torch.uint32, "PyTorch cannot turn a partial sum"),
    ]
    for op, dtype, message in refused:
        state, out = {"a": partial("sum", torch.float32), "z": partial(op, dtype)}, {"a": torch.zeros(4), "z": torch.zeros(4).to(dtype)}
        source, target = distattr.publish("terms", state), distattr.publish("reduced", out)
        with traffic() as rounds, pytest.raises(distattr.LayoutError, match=f"tensor 'z': .*{message}"):
            distattr.reshard(state, source, target, out, max_scratch=64)
        assert not rounds and not out["a"].any()
    state = {"large": partial("avg", torch.float16, 30000), "count": partial("sum", torch.int32, rank)}
    gathered("reducible", state, {"large": torch.full((4,), 30000).half(), "count": torch.full((4,), 6).int()})


SHARDINGS = {"a": "[dp, tp]", "b": "[dp/tp, _]", "c": "[_, tp*dp]", "d": "[_, tp(unit=2)]", "e": "[_, _]", "flat": "[dp*tp, _]"}


def labelling(rank, mesh):
    whole, names = counting(10, 8), list("abcde")
    weights = distattr.attach("labelled", rank, timeout=60)
    for name, tensor in weights.dtensors(mesh, names).items():
        assert tensor.to_local().data_ptr() in weights.addresses
        assert torch.equal(tensor.full_tensor(), whole), name
    with pytest.raises(distattr.LayoutError, match="no DTensor placements mean"):
        weights.dtensors(mesh, ["flat"])
    with pytest.raises(distattr.LayoutError, match="but the mesh has"):
        weights.dtensors(mesh["tp"], ["a"])

    module = nn.ParameterDict({name: nn.Parameter(whole.clone()) for name in SHARDINGS})
    module["tied"] = module["a"]
    with pytest.raises(distattr.LayoutError, match="no DTensor placements mean"):
        distattr.apply(module, "labelled", mesh)
    assert all(type(p) is nn.Parameter for p in module.values())
    labelled = nn.ParameterDict({name: module[name] for name in names})
    del labelled["b"], labelled["e"]
    labelled.register_buffer("b", whole.clone())
    labelled.register_buffer("e", whole.clone())
    distattr.apply(labelled, "labelled", mesh)
    assert torch.equal(labelled.b.full_tensor(), whole) and type(labelled.e) is torch.Tensor
    assert all(torch.equal(p.full_tensor(), whole) for p in labelled.values())
    assert distattr.apply(module, "labelled") == ("labelled", 1)
    assert module["tied"] is module["a"] and all(torch.equal(module[name], weights[name]) for name in SHARDINGS)


def on_a_mesh(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    labelling(rank, mesh)
    publishing(rank, mesh)
    sharing(rank, mesh)
    float4(rank, mesh)
    reducing(rank, mesh)


def test_dtensors(client, start_agent, spawn, tmp_path):
    save_file({name: counting(10, 8) for name in SHARDINGS}, tmp_path / "w.safetensors")
    client.push("labelled", tmp_path / "w.safetensors", {"mesh": "dp=2,tp=2", "shard": SHARDINGS})
    start_agent("labelled", "0-3", "--weights", tmp_path / "w.safetensors")
    spawn(4, on_a_mesh)


def test_stacks_and_transposes_in_one_process(client):
    state = {f"experts.{i}.{part}": torch.randn(3, 5) for i in range(2) for part in "uv"}
    distattr.publish("experts", state)
    sources = {"w": {"stack": ["experts.{0..1}.uv"], "dim": 1, "transpose": True}, "*.uv": {"concat": ["*.u", "*.v"]}}
    client.push("stacked", plan={"mesh": "x=1", "tensors": {"w": "float32[5,2,6]"}, "sources": sources})
    want = torch.stack([torch.cat([state[f"experts.{i}.{part}"] for part in "uv"]).T for i in range(2)], 1)
    assert torch.equal(distattr.reshard(state, "experts", "stacked")["w"], want)
