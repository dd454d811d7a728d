"""Checks the Python package on a GPU, with a real server and agent. $DISTATTRD is the command.

The GPU kit runs this where nothing can be installed, so it needs neither pytest nor
safetensors, and skips by name what needs PyTorch. test_cuda.py runs the same checks
on host memory and over the stand-in driver.
"""

import contextlib
import ctypes
import importlib.util
import json
import os
import struct
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import distattr

TENSORS = {"a": "bfloat16[301,64]", "b": "float8_e4m3fn[64,30]"}
# No byte is above 100, so every element is finite, and stays so when doubled.
A, B = bytes(i % 101 for i in range(301 * 64 * 2)), bytes(i % 97 for i in range(64 * 30))


class Skip(Exception):
    pass


class Node:
    """A server, and agents on `device`, which is "cuda" or "host". All lie in `folder`, and end with `stack`."""

    def __init__(self, device, folder, stack):
        self.device, self.folder, self.stack = device, Path(folder), stack
        server = self._start("serve", "--log-level=error", "--listen=127.0.0.1:0", "--etcd-listen=", "--data-dir", self.folder / "etcd")
        self.url = json.loads(server.stdout.readline())["url"]
        self.client = distattr.Client(self.url)
        header = {
            "a": {"dtype": "BF16", "shape": [301, 64], "data_offsets": [0, len(A)]},
            "b": {"dtype": "F8_E4M3", "shape": [64, 30], "data_offsets": [len(A), len(A) + len(B)]},
        }
        text = json.dumps(header).encode()
        (self.folder / "w.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + A + B)

    def _start(self, *arguments):
        command = [os.environ["DISTATTRD"], *arguments, "--json"]
        process = self.stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        self.stack.callback(process.terminate)
        return process

    def serve(self, name, ranks):
        """Has an agent hold the last of so many ranks, and returns a function that attaches to it."""
        self.client.push(name, plan={"mesh": f"tp={ranks}", "tensors": TENSORS, "shard": {"a": "[tp, _]", "b": "[_, tp]"}})
        where = ["--server", self.url, "--device", self.device, "--socket-dir", self.folder / "sockets"]
        agent = self._start("agent", name, "--ranks", str(ranks - 1), "--weights", self.folder / "w.safetensors", *where)
        assert agent.stdout.readline(), "the agent has exited"
        return lambda: distattr.attach(name, ranks - 1, timeout=60, socket_dir=self.folder / "sockets")

    def torch(self):
        """Returns PyTorch, and the checkpoint's tensors."""
        if importlib.util.find_spec("torch") is None:
            raise Skip("PyTorch is missing")
        import torch

        if self.device == "cuda" and not torch.cuda.is_available():
            raise Skip(f"PyTorch {torch.__version__} has no CUDA here")
        a = torch.frombuffer(bytearray(A), dtype=torch.bfloat16).view(301, 64)
        b = torch.frombuffer(bytearray(B), dtype=torch.float8_e4m3fn).view(64, 30)
        return torch, a, b


def same(got, want):
    assert got.dtype == want.dtype and got.cpu().float().equal(want.float()), f"got {got}, want {want}"


@contextlib.contextmanager
def driver_stream(weights):
    """Yields an attachment's GPU with its context current, and a stream that no other waits for."""
    gpu, stream = weights._hold.gpu, ctypes.c_void_p()
    with gpu.current():
        gpu.call("cuStreamCreate", ctypes.byref(stream), 1)
        yield gpu, stream
        gpu.call("cuStreamDestroy_v2", stream)


def read(weights, name):
    view, data = weights.view.tensors[name], ctypes.c_void_p()
    address, size = ctypes.c_uint64(weights.addresses[view.offset]), ctypes.c_size_t(view.nbytes)
    with driver_stream(weights) as (gpu, stream):
        gpu.call("cuMemHostAlloc", ctypes.byref(data), size, 1)
        gpu.call("cuMemcpyDtoHAsync_v2", data, address, size, stream)
        gpu.call("cuStreamSynchronize", stream)
        contents = ctypes.string_at(data, view.nbytes)
        gpu.call("cuMemFreeHost", data)
    return contents


def check_mapping(node):
    """Reads and writes through the driver alone. An update must wait for the write that it queued."""
    attach = node.serve("mapping", 2)
    with attach() as weights, attach() as other:
        assert read(weights, "a") == A[151 * 128 :]
        view = weights.view.tensors["b"]
        with weights.updating(), driver_stream(weights) as (gpu, stream):
            gpu.call("cuMemsetD8Async", ctypes.c_uint64(weights.addresses[view.offset]), 7, ctypes.c_size_t(view.nbytes), stream)
        assert read(other, "b") == b"\7" * view.nbytes


def check_tensors(node):
    _, a, b = node.torch()
    attach = node.serve("tensors", 2)
    with attach() as weights:
        for name, want in ("a", a[151:]), ("b", b[:, 15:]):
            assert str(weights[name].device) == weights.device and weights[name].data_ptr() in weights.addresses
            same(weights[name], want)
        with weights.updating():
            weights["a"].mul_(2)
    same(attach()["a"], a[151:] * 2)


def check_distributed_checkpoint(node):
    _, a, b = node.torch()
    import torch.distributed.checkpoint as dcp

    dcp.save({"a": -a, "b": b}, checkpoint_id=node.folder / "dcp")
    with node.serve("checkpoint", 2)() as weights:
        assert weights.load(node.folder / "dcp") == []
        same(weights["a"], -a[151:])
        same(weights["b"], b[:, 15:])


def check_nccl_with_one_rank(node):
    """Uses attached memory in a group that names no back end, which on a GPU means NCCL."""
    torch, a, b = node.torch()
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh

    if node.device == "cuda" and not dist.is_nccl_available():
        raise Skip(f"PyTorch {torch.__version__} has no NCCL")
    weights = node.serve("nccl", 1)()
    device = torch.device(weights.device)
    if node.device == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(init_method=f"file://{node.folder / 'group'}", rank=0, world_size=1)
    try:
        assert ("nccl" if node.device == "cuda" else "gloo") in dist.get_backend_config()
        dist.all_reduce(weights["a"])
        gathered = torch.zeros_like(weights["a"])
        dist.all_gather_into_tensor(gathered, weights["a"])
        same(gathered, a)
        same(weights.dtensors(init_device_mesh(device.type, (1,), mesh_dim_names=("tp",)), ["a"])["a"].full_tensor(), a)

        state = {"a": -a.to(device), "b": b.to(device)}
        source = distattr.publish("trainer", state, client=node.client)
        assert distattr.reshard(state, source, "nccl", client=node.client)["a"].device == device
        if node.device == "cuda":
            torch.cuda._sleep(1 << 30)  # The copies then queue behind about half a second of work.
        distattr.reshard(state, source, "nccl", dict(weights), client=node.client)
        assert node.device == "host" or torch.cuda.current_stream().query(), "reshard returned with copies queued"
        same(weights["a"], -a)
    finally:
        dist.destroy_process_group()


def check_the_training_example_over_nccl(node):
    """Runs it on every GPU, and then on the host. Both start from the same weights, so their losses agree."""
    torch, _, _ = node.torch()
    here = Path(__file__).resolve().parent
    script = next(path for path in (here / "train.py", here.parents[1] / "examples/train/train.py") if path.exists())

    def losses(ranks, environment):
        launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
        done = subprocess.run([*launch, script], env=os.environ | environment, stdout=subprocess.PIPE, text=True, check=True, timeout=300)
        return [float(line.split()[-1]) for line in done.stdout.splitlines() if line.startswith("step")]

    on_device = losses(torch.cuda.device_count() if node.device == "cuda" else 2, {})
    assert len(on_device) == 10 and on_device[-1] < on_device[0] / 2, on_device
    torch.testing.assert_close(on_device, losses(1, {"CUDA_VISIBLE_DEVICES": ""}), rtol=0.02, atol=0.002)


def run(check, node):
    """Prints a check's outcome, and returns whether it failed."""
    try:
        check(node)
    except Skip as reason:
        print(f"SKIP {check.__name__}: {reason}", flush=True)
    except Exception:
        traceback.print_exc()
        print(f"FAIL {check.__name__}", flush=True)
        return True
    else:
        print(f"PASS {check.__name__}", flush=True)
    return False


def main():
    for variable in "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME":
        os.environ.setdefault(variable, "lo")
    checks = [value for name, value in globals().items() if name.startswith("check_")]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        node = Node("cuda", folder, stack)
        return sum(run(check, node) for check in checks)


if __name__ == "__main__":
    sys.exit(main())
