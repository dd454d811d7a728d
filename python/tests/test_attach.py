import gc
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tensors import shard_of

import distattr

FLOATS = ["float64", "float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]


@pytest.fixture
def tiny(root):
    return root / "testdata/tiny-llama.safetensors"


def test_two_workers_run_tiny_llama(root):
    run = subprocess.run([root / "examples/worker/run.sh"], env=os.environ | {"PYTHON": sys.executable}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    differences = re.findall(r"unsharded model's by (\d\.\de[-+]\d\d)", run.stdout)
    print(differences)
    assert len(differences) == 2 and max(map(float, differences)) <= 1e-5


def test_transposed_export(root, client, start_agent, tiny):
    client.push("opt", root / "testdata/tiny-llama.opt.onnx.gz", root / "examples/worker/plan.yaml")
    start_agent("opt", "1", "--weights", tiny)
    weights = distattr.attach("opt", 1, timeout=30)
    assert weights.view.tensors["model.layers.0.self_attn.k_proj.weight"].stored_dims == (1, 0)
    mapped = [line for line in Path("/proc/self/maps").read_text().splitlines() if line.startswith(f"{weights.addresses.start:x}-")]
    assert "memfd:distattr" in mapped[0]
    whole = load_file(tiny)
    # The exporter merges equal tensors, so some names are aliases.
    assert sum(name in weights for name in whole) >= 17
    for name, view in weights.view.tensors.items():
        if view.role == "parameter":
            assert torch.equal(weights[name], shard_of(whole[name], view)), name
            assert weights[name].data_ptr() in weights.addresses


def test_a_killed_worker_attaches_again_without_a_read(root, client, start_agent, tiny, tmp_path):
    checkpoint = tmp_path / "w.safetensors"
    checkpoint.write_bytes(tiny.read_bytes())
    plan = {"mesh": "tp=2", "shard": {"lm_head.weight": "[tp, _]"}}
    client.push("killed", tiny, plan)
    agent = start_agent("killed", "0", "--weights", checkpoint)
    agent.until(1, "ready")
    # From here on, any read of the checkpoint would fail.
    checkpoint.write_bytes(b"")
    code = "import distattr; w = distattr.attach('killed', 0); print(w.version, flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        assert worker.stdout.readline() == b"1\n"
        worker.kill()
    weights = distattr.attach("killed", 0, timeout=30)
    assert torch.equal(weights["lm_head.weight"], load_file(tiny)["lm_head.weight"][:128])

    # The weights outlive the agent too, and its successor need not wait for its claim.
    agent.kill()
    agent.wait()
    assert torch.equal(weights["model.norm.weight"], load_file(tiny)["model.norm.weight"])
    start_agent("killed", "0", "--weights", tiny).until(1, "ready")
    assert distattr.attach("killed", 0, timeout=30).version == 1


def test_the_last_tensor_holds_the_version(client, start_agent):
    def push(sharding):
        client.push("held", plan={"mesh": "x=2", "tensors": {"w": "float32[1024,1536]"}, "shard": {"w": sharding}})

    push("[x, _]")
    agent = start_agent("held", "0", "--memory-limit", "6MiB")
    with distattr.attach("held", 0, timeout=30) as weights:
        row = weights["w"][3].fill_(7)
    with pytest.raises(distattr.AttachError, match="closed"):
        weights["w"]
    push("[_, x]")
    agent.until(2, "waiting")
    with pytest.raises(distattr.AttachError, match="waiting for the workers to detach"):
        distattr.attach("held", 0, after=1, timeout=0.3)
    assert row.sum() == 7 * 1536
    del row
    gc.collect()
    assert distattr.attach("held", 0, after=1, timeout=30)["w"].shape == (1024, 768)


# The child reports what it reads once its input ends. libc's fork runs none of Python's hooks.
FORK = """
import ctypes, os, signal, sys, distattr
weights = distattr.attach(sys.argv[1], 0, timeout=30)
first = ctypes.c_uint8.from_address(weights.addresses[weights.view.tensors["w"].offset])
first.value = 7
if (ctypes.PyDLL(None) if sys.argv[1] == "forked-in-c" else os).fork() == 0:
    sys.stdin.read()
    print(first.value, flush=True)
    os._exit(0)
if sys.argv[1] == "forked-and-killed":
    os.kill(os.getpid(), signal.SIGKILL)
weights.close()
"""


@pytest.mark.parametrize("name", ["forked", "forked-and-killed", "forked-in-c"])
def test_a_forked_child_does_not_hold_the_version(client, start_agent, name):
    def push(tensor, **keys):
        client.push(name, plan={"mesh": "x=1", "tensors": {tensor: "uint8[3000000]"}, **keys})

    push("w")
    start_agent(name, "0", "--memory-limit", "6MiB")
    with subprocess.Popen([sys.executable, "-c", FORK, name], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.wait()
        # Two copies do not fit, so the new one is offered only if nothing holds the old.
        push("other", sources={"other": "w"})
        assert distattr.attach(name, 0, after=1, timeout=20)["other"][0] == 7
        assert parent.communicate()[0] == b"7\n"


def test_no_agent():
    with pytest.raises(distattr.AttachError, match="no agent serves it"):
        distattr.attach("absent", 0, timeout=0.1)


def test_regions_of_several_files(client, start_agent):
    name = "n" * 100
    client.push(name, plan={"mesh": "x=1", "tensors": {"big": f"uint8[{260 << 30}]", "last": "int32[3]", "none": "int8[0,2]"}})
    start_agent(name, "0")
    weights = distattr.attach(name, 0, timeout=30)
    weights["big"][(1 << 30) - 1 : (1 << 30) + 1] = 9
    weights["last"].fill_(5)
    again = distattr.attach(name, 0, timeout=30)
    assert again["big"][(1 << 30) - 2 : (1 << 30) + 2].tolist() == [0, 9, 9, 0]
    assert again["last"].tolist() == [5, 5, 5] and again["none"].shape == (0, 2)


def test_casts_match_pytorch(client, start_agent, tmp_path):
    halves = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32).to(torch.int16)
    noise = torch.randint(-(1 << 31), 1 << 31, (1 << 16,), generator=torch.Generator().manual_seed(1)).to(torch.int32)
    values = torch.cat([halves.view(torch.float16).float(), halves.view(torch.bfloat16).float(), noise.view(torch.float32)])
    sources = {name: values.to(getattr(torch, name)).clone() for name in FLOATS}
    save_file(sources, tmp_path / "w.safetensors")
    pairs = {f"{a}-{b}": (a, b) for a in FLOATS for b in FLOATS}
    tensors = {name: f"{b}[{len(values)}]" for name, (_, b) in pairs.items()}
    client.push("casts", plan={"mesh": "x=1", "tensors": tensors, "sources": {"*-*": {"rename": "*", "cast": True}}})
    start_agent("casts", "0", "--weights", tmp_path / "w.safetensors")
    weights = distattr.attach("casts", 0, timeout=30)
    for name, (a, b) in pairs.items():
        want = sources[a].to(getattr(torch, b))
        assert weights[name].dtype == want.dtype
        torch.testing.assert_close(weights[name].double(), want.double(), rtol=0, atol=0, equal_nan=True, msg=name)
