"""Loading checkpoints that torch.distributed.checkpoint wrote into real agents' memory."""

import os
import pickle
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from tensors import counting, shard_of
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import distattr

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:TypedStorage")

SHARDINGS = {
    "rows": "[tp, _]",
    "columns": "[_, tp]",
    "blocks": "[tp(blocks=3), _]",
    "segments": "[4@tp + 2@_ + 5@tp, _]",
    "whole": "[_, _]",
    "empty": "[_, tp(unit=7)]",
}


@pytest.fixture
def attach(client, start_agent, request):
    """Pushes a plan file, and returns an attachment for each of its two ranks."""

    def start(plan, model=None):
        name = request.node.name.replace("[", "-").rstrip("]")
        client.push(name, model, {"mesh": "tp=2"} | plan)
        start_agent(name, "0-1")
        return [distattr.attach(name, rank, timeout=30) for rank in range(2)]

    return start


@pytest.fixture
def save(tmp_path):
    def write(state):
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        dcp.save(state, checkpoint_id=folder)
        return folder

    return write


def assert_holds(weights, name, whole):
    want = shard_of(whole, weights.view.tensors[name])
    torch.testing.assert_close(weights[name], want, rtol=0, atol=0, msg=lambda text: f"{name}: {text}")


def train_and_save(rank):
    """Saves from a 2 by 2 grid, and a step of FSDP2 with its optimiser. Rank 0 also saves the latter whole."""
    folder = Path(os.environ["FOLDER"])
    grid = init_device_mesh("cpu", (2, 2))
    state = {name: distribute_tensor(counting(11, 7) + i, grid, [Shard(0), Shard(1)]) for i, name in enumerate(SHARDINGS)}
    dcp.save(state | {"scalar": torch.tensor(5.0), "step": 3}, checkpoint_id=folder / "grid")

    torch.manual_seed(0)
    model = fully_shard(nn.Sequential(nn.Linear(6, 10)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(3, 6)).square().sum().backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optim": moments}, checkpoint_id=folder / "trained")
    whole = {name: tensor.full_tensor() for name, tensor in weights.items()}
    whole |= {f"{name}.{key}": moments["state"][name][key].full_tensor() for name in weights for key in ("exp_avg", "exp_avg_sq")}
    if rank == 0:
        torch.save(whole, folder / "whole.pt")


def test_loads_what_four_ranks_saved_into_another_layout(client, start_agent, attach, spawn, tmp_path, monkeypatch):
    monkeypatch.setenv("FOLDER", str(tmp_path))
    spawn(4, train_and_save)
    tensors = dict.fromkeys(SHARDINGS, "float32[11,7]") | {"scalar": "float32[]"}
    for weights in attach({"tensors": tensors, "shard": SHARDINGS}):
        assert weights.load(tmp_path / "grid") == []
        for i, name in enumerate(SHARDINGS):
            assert_holds(weights, name, counting(11, 7) + i)
        assert weights["scalar"] == 5

    tensors = {"0.weight": "float32[10,6]", "0.bias": "float32[10]"}
    optimizer = {"kind": "adamw", "shard": "dp"}
    client.push("trained", plan={"mesh": "dp=3,tp=2", "tensors": tensors, "shard": {"0.weight": "[_, tp]"}, "optimizer": optimizer})
    start_agent("trained", "3")
    weights = distattr.attach("trained", 3, timeout=30)
    assert weights.load(dcp.FileSystemReader(tmp_path / "trained"), prefix="model.", optimizer="optim.state.") == []
    for name, whole in torch.load(tmp_path / "whole.pt").items():
        assert_holds(weights, name, whole)

    # PyTorch's own planner passes over a hole in silence.
    metadata = pickle.loads((tmp_path / "trained/.metadata").read_bytes())
    del metadata.state_dict_metadata["model.0.weight"].chunks[1]
    (tmp_path / "trained/.metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(distattr.LayoutError, match="hold 21 elements for a shard of 30"):
        weights.load(tmp_path / "trained", prefix="model.")


def test_optimiser_state_follows_its_weight(attach, save):
    plan = {"tensors": {"w": "bfloat16[6,4]", "kept": "bfloat16[2]"}, "optimizer": {"kind": "adam", "shard": "tp"}}
    whole = counting(6, 4) + 1 / 3
    folder = save({"w": whole, "kept.master": torch.ones(2)})
    for weights in attach(plan):
        for tensor in weights.values():
            tensor.fill_(9)
        missing = weights.load(folder, cast=True, rename={"kept": None})
        assert set(missing) == {"w.exp_avg", "w.exp_avg_sq", "kept", "kept.master", "kept.exp_avg", "kept.exp_avg_sq"}
        assert_holds(weights, "w", whole.bfloat16())
        assert_holds(weights, "w.master", whole)
        assert not weights["w.exp_avg"].any() and all((weights[name] == 9).all() for name in missing if name.startswith("kept"))
        with pytest.raises(distattr.LayoutError, match="no key 'w.exp_avg' or 'optim.w.exp_avg'"):
            weights.load(folder, cast=True, rename={"kept": None}, optimizer="optim.")


def test_transposed_weights(root, attach, save):
    ranks = attach({"shard": {"*k_proj.weight": "[tp, _]"}, "dims": {"batch": 1, "seq": 4}}, root / "testdata/tiny-llama.opt.onnx.gz")
    views = [view for view in ranks[0].view.tensors.values() if view.role == "parameter"]
    assert any(view.stored_dims for view in views)
    whole = {view.name: torch.randn(view.shape) for view in views}
    folder = save(whole)
    for weights in ranks:
        weights.load(folder)
        for name in whole:
            assert_holds(weights, name, whole[name])


def test_a_tied_weight_loads_under_any_name_and_a_missing_buffer_is_named(start_agent, save):
    model = nn.ParameterDict({"embed": nn.Parameter(counting(3, 2))})
    model["head"] = model["embed"]
    model.register_buffer("inv_freq", torch.ones(2))
    distattr.publish("tied-load", model)
    start_agent("tied-load", "0")
    weights = distattr.attach("tied-load", 0, timeout=30)
    assert weights.load(save({"head": counting(3, 2)})) == ["inv_freq"]
    assert_holds(weights, "embed", counting(3, 2))


def test_a_rank_may_hold_nothing_of_the_checkpoint(attach, save):
    _, weights = attach({"tensors": {"w": "float32[1]"}, "shard": {"w": "[tp]"}, "optimizer": {"kind": "sgd"}})
    assert weights.load(save({"w": torch.ones(1)})) == ["w.momentum"]


def test_float4(attach, save):
    pairs = counting(3, 6).to(torch.uint8)
    folder = save({"w": pairs.view(torch.float4_e2m1fn_x2)})
    for rank, weights in enumerate(attach({"tensors": {"w": "float4_e2m1[3,12]"}, "shard": {"w": "[_, tp]"}})):
        weights.load(folder)
        assert torch.equal(weights["w"], pairs.chunk(2, 1)[rank].flatten())


def test_refuses_before_writing(attach, save, tmp_path):
    weights, _ = attach({"tensors": {"a": "float32[4]", "z": "bfloat16[4]"}, "shard": {"*": "[tp]"}})
    refusals = [
        ({}, {}, "the checkpoint has no key 'z'; its keys are such as \\['a'\\]"),
        ({"z": 3}, {}, "'z' is not a tensor"),
        ({"z": torch.ones(5).bfloat16()}, {}, r"is bfloat16\[4\], but the checkpoint's 'z' is torch.bfloat16\[5\]"),
        ({"z": torch.ones(4)}, {}, "pass cast=True"),
        ({"z": torch.ones(4).to(torch.float8_e4m3fn)}, {"cast": True}, "16 bits or more"),
        ({"z": torch.ones(4).int()}, {"cast": True}, "16 bits or more"),
        ({"z": torch.ones(4).bfloat16()}, {"rename": {"z": "other"}}, "no key 'other'"),
    ]
    for state, options, message in refusals:
        with pytest.raises(distattr.LayoutError, match=message):
            weights.load(save({"a": torch.ones(4)} | state), **options)
    with pytest.raises(distattr.Error, match="not the folder of a finished PyTorch distributed checkpoint"):
        weights.load(tmp_path / "absent")
    assert not weights["a"].any()


@pytest.mark.filterwarnings("ignore:Detected an existing checkpoint")
def test_a_checkpoint_that_changes_fails_the_update(attach, save):
    weights, _ = attach({"tensors": {"a": "float32[4]"}})
    folder, read = save({"a": torch.ones(4)}), dcp.FileSystemReader.read_data

    def overwritten(reader, plan, planner):
        dcp.save({"a": torch.zeros(4)}, checkpoint_id=folder)
        return read(reader, plan, planner)

    with mock.patch.object(dcp.FileSystemReader, "read_data", overwritten), mock.patch.object(weights._connection, "_send") as send:
        with pytest.raises(distattr.Error, match="changed while it was being read"):
            weights.load(folder)
    assert send.call_args_list == [mock.call("begin"), mock.call("abandon")]
