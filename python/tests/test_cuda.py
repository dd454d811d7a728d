"""GPU memory with no GPU: the stand-in driver, and the checks of gpu_checks.py on host memory."""

import contextlib
import os
import struct
import subprocess
import sys

import gpu_checks
import pytest

# Byte offsets in the stand-in's control file, which standin.h describes.
TAKEN, EXCLUSIVE, VIOLATIONS, VIOLATION = 32, 48, 88, 112

ATTACH = "import distattr; weights = distattr.attach('standin', 1, timeout=30); print(weights.device); "
FORK = """
import os
if os.fork() == 0:
    weights.close()
    os._exit(0)
os.wait()
os._exit(0)
"""


@pytest.fixture
def control(root, tmp_path, monkeypatch):
    """Gives child processes a stand-in driver with two devices of 1 GiB, and yields its control file."""
    library, control = tmp_path / "libcuda.so.1", tmp_path / "libcuda.so.1.control"
    source = root / "gpu/gputest/testdata/standin.c"
    subprocess.run([os.environ.get("CC", "cc"), "-std=gnu11", "-shared", "-fPIC", "-pthread", "-o", library, source, "-ldl"], check=True)
    control.write_bytes(struct.pack("qq", 2, 1 << 30).ljust(8192, b"\0"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    yield control
    assert word(control, VIOLATIONS) == 0, control.read_bytes()[VIOLATION : VIOLATION + 256]


def word(control, offset):
    return struct.unpack_from("q", control.read_bytes(), offset)[0]


def test_checks_over_the_stand_in(control):
    run = subprocess.run([sys.executable, "-S", gpu_checks.__file__], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "PASS check_mapping\n" in run.stdout and "SKIP check_nccl_with_one_rank: PyTorch is missing\n" in run.stdout


def test_workers_over_the_stand_in(control, client, start_agent):
    client.push("standin", plan={"mesh": "tp=2", "tensors": {"a": "bfloat16[301,64]"}, "shard": {"a": "[tp, _]"}})
    start_agent("standin", "0-1", device="cuda").until(1, "ready")

    def worker(visible, code=""):
        env = os.environ | {"CUDA_VISIBLE_DEVICES": visible}
        return subprocess.run([sys.executable, "-c", ATTACH + code], env=env, capture_output=True, text=True)

    run = worker("1", "weights.close()")
    assert (run.stderr, run.stdout) == ("", "cuda:0\n")
    assert "CUDA_VISIBLE_DEVICES hides" in worker("0").stderr

    # Neither process calls the driver to unmap: the parent leaves that to its exit, and the child may not.
    unmaps = control.read_bytes().partition(b"cuMemUnmap")[2][:54]
    assert worker("1", FORK).stderr == ""
    assert unmaps and control.read_bytes().partition(b"cuMemUnmap")[2][:54] == unmaps

    with control.open("r+b") as file:
        for offset in TAKEN, EXCLUSIVE:
            os.pwrite(file.fileno(), struct.pack("q", 1), offset)
    assert "is in exclusive-process compute mode" in worker("1").stderr


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:TypedStorage")
def test_checks_on_host_memory(tmp_path):
    with contextlib.ExitStack() as stack:
        node = gpu_checks.Node("host", tmp_path, stack)
        gpu_checks.check_tensors(node)
        gpu_checks.check_distributed_checkpoint(node)
        gpu_checks.check_nccl_with_one_rank(node)
        gpu_checks.check_the_training_example_over_nccl(node)
