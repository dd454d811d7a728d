"""What publish, reshard and apply make of real state dicts, in one process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from tensors import counting
from torch import nn
from torch.distributed.checkpoint._nested_dict import flatten_state_dict

import distattr
from distattr._group import Group


def tied(device="cpu"):
    model = nn.ModuleDict({"embed": nn.Embedding(6, 4, device=device), "head": nn.Linear(4, 6, device=device)})
    model["head"].weight = model["embed"].weight
    return model


def test_nested_optimiser_state(client):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(5, 3)).square().sum().backward()
    optimizer.step()
    plain = {"model": model.state_dict(), "optim": optimizer.state_dict(), "history": [torch.ones(2), 7]}
    want = {name: value for name, value in flatten_state_dict(plain)[0].items() if isinstance(value, torch.Tensor)}
    for state in plain, plain | {"model": model, "optim": optimizer}:
        ref = distattr.publish("nested", state)
        torch.testing.assert_close(distattr.reshard(state, ref, ref), want, rtol=0, atol=0)
    roles = {name: view.role for name, view in client.rank(ref, 0).tensors.items()}
    assert [roles[name] for name in ("model.0.weight", "model.1.running_var", "optim.state.0.exp_avg")] == ["parameter", "buffer", "state"]
    assert len(client.rank(distattr.publish("optimiser", optimizer.state_dict()), 0).tensors) == 12

    with pytest.raises(distattr.LayoutError, match="two entries .* 'a.b'"):
        distattr.publish("refused", {"a": {"b": torch.ones(1)}, "a.b": torch.ones(1)})
    with pytest.raises(distattr.LayoutError, match="'a.b' is a ndarray"):
        distattr.publish("refused", {"a": {"b": torch.ones(1).numpy()}})


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_tied_weight_is_stored_once(client, device):
    flat = torch.zeros(8, device=device)
    views = {"low": flat[:4], "high": flat[4:], "strided": flat[::2], "bits": flat[:4].view(torch.int32), "short": flat[:2]}
    tensors = client.rank(distattr.publish("tied", tied(device).state_dict() | views), 0).tensors
    want = {"embed.weight": ("head.weight",)} | dict.fromkeys(["head.bias", *views], ())
    assert {name: view.aliases for name, view in tensors.items()} == want


def test_a_tied_weight_arrives_under_each_name():
    model = tied()
    ref = distattr.publish("tied", model)
    torch.testing.assert_close(distattr.reshard(model, ref, ref), dict(model.state_dict()), rtol=0, atol=0)
    untied = {name: torch.zeros_like(tensor) for name, tensor in model.state_dict().items()}
    distattr.reshard(model, ref, ref, untied)
    torch.testing.assert_close(untied, dict(model.state_dict()), rtol=0, atol=0)


def test_float4(client, start_agent):
    pairs = counting(3, 4).to(torch.uint8)
    state = {"w": pairs.view(torch.float4_e2m1fn_x2)}
    ref = distattr.publish("float4", state)
    view = client.rank(ref, 0).tensors["w"]
    assert (view.dtype, view.shape, view.nbytes) == ("float4_e2m1", (3, 8), 12)
    start_agent("float4", "0")
    weights = distattr.attach("float4", 0, timeout=30)
    with mock.patch.object(weights, "updating", wraps=weights.updating) as updating:
        distattr.reshard(state, ref, ref, weights)
    assert torch.equal(weights["w"], pairs.flatten()) and updating.call_count == 1

    with pytest.raises(distattr.LayoutError, match="pairs do not lie along a last dim"):
        distattr.publish("refused", {"w": state["w"].T})
    client.push("turned4", plan={"mesh": "x=1", "tensors": {"w": "float4_e2m1[8,3]"}, "sources": {"w": {"transpose": True}}})
    with pytest.raises(distattr.LayoutError, match="cannot be transposed"):
        distattr.reshard(state, ref, "turned4")

    module = nn.ParameterDict({"w": nn.Parameter(state["w"], requires_grad=False)})
    client.push("cut4", plan={"mesh": "x=2", "tensors": {"w": "float4_e2m1[3,8]"}, "shard": {"w": "[_, x]"}})
    distattr.apply(module, "cut4", rank=1)
    assert module["w"].dtype == state["w"].dtype and torch.equal(module["w"].view(torch.uint8), pairs[:, 2:])


def test_apply_cuts_buffers(client):
    def model():
        norm = nn.BatchNorm1d(5)
        norm.running_mean += counting(5)
        norm.register_buffer("same", norm.running_mean, persistent=False)
        norm.register_buffer("unplanned", torch.ones(3), persistent=False)
        return norm

    tensors = dict.fromkeys(["weight", "bias", "running_mean", "running_var"], "float32[5]") | {"num_batches_tracked": "int64[]"}
    client.push("buffers-cut", plan={"mesh": "tp=2", "tensors": tensors, "shard": {"num_batches_tracked": "[]", "*": "[tp]"}})
    norm = model()
    untouched = norm.unplanned, norm.num_batches_tracked
    distattr.apply(norm, "buffers-cut", rank=1)
    assert norm.running_mean.tolist() == [3, 4] and norm.same is norm.running_mean
    assert norm.unplanned is untouched[0] and norm.num_batches_tracked is untouched[1]
    assert list(norm.state_dict()) == list(model().state_dict()) and len(list(norm.parameters())) == 2
    assert norm.eval()(torch.zeros(1, 2)).shape == (1, 2)

    norm = model()
    norm.running_var = torch.ones(4)
    with pytest.raises(distattr.LayoutError, match=r"'running_var' has shape \[4\]"):
        distattr.apply(norm, "buffers-cut", rank=1)
    assert norm.weight.shape == norm.running_mean.shape == (5,)


def test_reshard_fills_inference_tensors_and_refuses_expanded_ones():
    state = {"a": counting(2, 3), "b": counting(2, 3)}
    ref = distattr.publish("odd-targets", state)
    with torch.inference_mode():
        out = {"a": torch.zeros(2, 3), "b": torch.zeros(2, 3)}
    with pytest.raises(distattr.LayoutError, match="'b' as an expanded view"):
        distattr.reshard(state, ref, ref, out | {"b": torch.zeros(3).expand(2, 3)})
    assert not out["a"].any()
    torch.testing.assert_close(distattr.reshard(state, ref, ref, out), state, rtol=0, atol=0)


def test_reshard_waits_for_the_device_after_the_last_copy():
    state, out, seen = {"a": torch.ones(3)}, {"a": torch.zeros(3)}, []
    ref = distattr.publish("waits", state)
    with mock.patch.object(torch.cpu, "synchronize", lambda device: seen.append(out["a"].tolist())):
        distattr.reshard(state, ref, ref, out)
    assert seen == [[1, 1, 1]]


def test_a_group_with_no_back_end_named(tmp_path):
    dist.init_process_group(init_method=f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    try:
        assert dist.get_backend() == "undefined" and Group(None).device == torch.device("cpu")
        # What PyTorch records for such a group on a machine with GPUs, and for those that name theirs.
        devices = {"cuda:nccl": "cuda:3", "cpu:gloo,cuda:nccl": "cuda:3", "cpu:gloo,cuda:gloo": "cpu", "cuda:gloo": "cuda:3"}
        for config, device in devices.items():
            with (
                mock.patch.dict(dist.distributed_c10d._world.pg_backend_config, {dist.group.WORLD: config}),
                mock.patch.multiple(torch.cuda, is_available=lambda: True, current_device=lambda: 3),
            ):
                assert Group(None).device == torch.device(device)
    finally:
        dist.destroy_process_group()
