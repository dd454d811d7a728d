"""Attaching to GPU memory: over the stand-in driver, and with --gpu from PyTorch on a real one."""

import os
import struct
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import distattr

PLAN = {"mesh": "tp=2", "tensors": {"a": "bfloat16[301,64]", "b": "float8_e4m3fn[64,30]"}, "shard": {"a": "[tp, _]", "b": "[_, tp]"}}

# The stand-in has no kernels, so this reads through the driver what PyTorch would be given.
READ = """
import ctypes, sys, distattr
weights = distattr.attach("standin", 1, timeout=30)
gpu, view, data, stream = weights._hold.gpu, weights.view.tensors["a"], ctypes.c_void_p(), ctypes.c_void_p()
with gpu.current():
    gpu.call("cuStreamCreate", ctypes.byref(stream), 1)
    gpu.call("cuMemHostAlloc", ctypes.byref(data), ctypes.c_size_t(view.nbytes), 1)
    gpu.call("cuMemcpyDtoHAsync_v2", data, ctypes.c_uint64(weights.addresses[view.offset]), ctypes.c_size_t(view.nbytes), stream)
    gpu.call("cuCtxSynchronize")
    print(weights.device, ctypes.string_at(data, view.nbytes).hex())
    gpu.call("cuMemFreeHost", data)
    gpu.call("cuStreamDestroy_v2", stream)
weights.close()
"""


@pytest.fixture
def whole(tmp_path):
    tensors = {"a": torch.randn(301, 64).bfloat16(), "b": torch.randn(64, 30).to(torch.float8_e4m3fn)}
    save_file(tensors, tmp_path / "w.safetensors")
    return tensors


def test_stand_in(request, root, client, start_agent, whole, tmp_path, monkeypatch):
    if request.config.getoption("--gpu"):
        pytest.skip("a real GPU is being tested")
    library, control = tmp_path / "libcuda.so.1", tmp_path / "libcuda.so.1.control"
    source = root / "gpu/gputest/testdata/standin.c"
    subprocess.run([os.environ.get("CC", "cc"), "-std=gnu11", "-shared", "-fPIC", "-pthread", "-o", library, source, "-ldl"], check=True)
    # standin.h describes the file: two devices of 1 GiB, and in word 11 the rules broken.
    control.write_bytes(struct.pack("qq", 2, 1 << 30).ljust(8192, b"\0"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    client.push("standin", plan=PLAN)
    start_agent("standin", "0-1", "--weights", tmp_path / "w.safetensors", "--cuda-driver", library, device="cuda").until(1, "ready")

    def worker(visible):
        env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": visible}
        return subprocess.run([sys.executable, "-c", READ], env=env, capture_output=True, text=True)

    run = worker("1")
    assert (run.stderr, run.stdout.split()) == ("", ["cuda:0", whole["a"][151:].view(torch.uint8).numpy().tobytes().hex()])
    assert "CUDA_VISIBLE_DEVICES hides" in worker("0").stderr
    assert struct.unpack_from("q", control.read_bytes(), 88) == (0,), control.read_bytes()[112:368]


def test_real_gpu(request, client, start_agent, whole, tmp_path):
    if not request.config.getoption("--gpu"):
        pytest.skip("needs a GPU: run make test-gpu")
    client.push("gpu", plan=PLAN)
    start_agent("gpu", "1", "--weights", tmp_path / "w.safetensors", device="cuda").until(1, "ready")
    with distattr.attach("gpu", 1) as weights:
        for name, want in ("a", whole["a"][151:]), ("b", whole["b"][:, 15:]):
            assert weights[name].is_cuda and weights[name].dtype == want.dtype and weights[name].data_ptr() in weights.addresses
            assert torch.equal(weights[name].float().cpu(), want.float())
        weights["a"].mul_(2)
    assert torch.equal(distattr.attach("gpu", 1)["a"].cpu(), whole["a"][151:] * 2)
