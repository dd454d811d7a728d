"""Times loading all eight ranks of a checkpoint in the page cache, beside the safetensors library.

Both sides allocate each rank's memory and fill it, using every core. The
agent's time runs from starting its process to its report that all is ready.
"""

import contextlib
import ctypes
import json
import mmap
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

import distattr

DISTATTRD = os.environ.get("DISTATTRD", "bin/distattrd")
RANKS, LAYERS, HIDDEN, INNER, ROUNDS = 8, 112, 1024, 2816, 5
CORES = len(os.sched_getaffinity(0))
# A Llama layer: each weight's shape, and the dim that is cut.
LAYER: dict[str, tuple[tuple[int, ...], int | None]] = {
    "q_proj": ((HIDDEN, HIDDEN), 0),
    "k_proj": ((HIDDEN // 4, HIDDEN), 0),
    "v_proj": ((HIDDEN // 4, HIDDEN), 0),
    "o_proj": ((HIDDEN, HIDDEN), 1),
    "gate_proj": ((INNER, HIDDEN), 0),
    "up_proj": ((INNER, HIDDEN), 0),
    "down_proj": ((HIDDEN, INNER), 1),
    "input_norm": ((HIDDEN,), None),
    "post_norm": ((HIDDEN,), None),
}
TENSORS = {f"layers.{i}.{name}": entry for i in range(LAYERS) for name, entry in LAYER.items()}


@contextlib.contextmanager
def running(*args: str | Path) -> Iterator[tuple[int, Iterator[dict[str, str]]]]:
    """Yields a command's process id and its events."""
    with subprocess.Popen([DISTATTRD, *args, "--json"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        try:
            yield process.pid, map(json.loads, process.stdout)
        finally:
            process.terminate()


def level(size: int, pages: int) -> None:
    """Starts either side alike: with no memory of its own, and with the pages that it will get just freed.

    A virtual machine may hand idle memory back to its host, and the next touch
    then costs several times as much as all else that is being timed.
    """
    ctypes.CDLL(None).malloc_trim(0)
    with mmap.mmap(-1, size * 5 // 4, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(pages)
        for at in range(0, len(memory), mmap.PAGESIZE):
            memory[at] = 1


def slices(path: Path, rank: int) -> dict[str, torch.Tensor]:
    """Loads one rank. A slice is a view of the file, so it is copied into the rank's own memory."""
    shards = {}
    with safe_open(path, "pt") as file:
        for name, (shape, cut) in TENSORS.items():
            index = tuple(slice(rank * n // RANKS, (rank + 1) * n // RANKS) if dim == cut else slice(None) for dim, n in enumerate(shape))
            shards[name] = file.get_slice(name)[index].clone(memory_format=torch.contiguous_format)
    return shards


def time_slices(path: Path, threads: int) -> float:
    level(path.stat().st_size, mmap.MADV_NORMAL)
    torch.set_num_threads(max(CORES // threads, 1))
    with ThreadPoolExecutor(threads) as pool:
        start = time.perf_counter()
        ranks = list(pool.map(lambda rank: slices(path, rank), range(RANKS)))
        seconds = time.perf_counter() - start
    assert len(ranks) == RANKS
    return seconds


def time_agent(path: Path, record: Callable[[str, float], None], check: bool) -> None:
    level(path.stat().st_size, mmap.MADV_HUGEPAGE)
    start = time.perf_counter()
    with running("agent", "bench", "--ranks", f"0-{RANKS - 1}", "--device", "host", "--weights", path) as (pid, events):
        with ThreadPoolExecutor(1) as pool:
            ready = pool.submit(lambda: next(time.perf_counter() for event in events if event["state"] == "ready"))
            while wait([ready], timeout=0.02).not_done:
                # The weights are shared memory, so this is everything else that it has written to.
                record("private", int(re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024)
        record("agent", ready.result() - start)
        start = time.perf_counter()
        tensors = dict(distattr.attach("bench", 5))
        record("attach", time.perf_counter() - start)
        if check:
            torch.testing.assert_close(tensors, slices(path, 5), rtol=0, atol=0)


def main() -> None:
    figures: dict[str, list[float]] = {}

    def record(name: str, value: float) -> None:
        figures.setdefault(name, []).append(value)

    with (
        tempfile.TemporaryDirectory() as folder,
        running("serve", "--listen", "127.0.0.1:0", "--etcd-listen", "", "--data-dir", folder + "/etcd") as (_, events),
    ):
        os.environ.update(DISTATTR_SERVER=next(events)["url"], DISTATTR_SOCKET_DIR=folder)
        path = Path(folder, "model.safetensors")
        base = {name: torch.randn(shape).bfloat16() for name, (shape, _) in LAYER.items()}
        save_file({name: base[name.rpartition(".")[2]].roll(i) for i, name in enumerate(TENSORS)}, path)
        os.sync()
        size = path.stat().st_size
        tensors = {name: f"bfloat16{list(shape)}" for name, (shape, _) in TENSORS.items()}
        shard = {f"*.{name}": ["[tp, _]", "[_, tp]"][cut] for name, (_, cut) in LAYER.items() if cut is not None}
        distattr.Client().push("bench", plan={"mesh": f"tp={RANKS}", "tensors": tensors, "shard": shard})
        for turn in range(ROUNDS):
            time_agent(path, record, check=turn == 0)
            record("in turn", time_slices(path, 1))
            record("at once", time_slices(path, min(CORES, RANKS)))
    median = {name: statistics.median(values) for name, values in figures.items()}
    print(f"{size / 1e9:.2f} GB in {len(TENSORS)} tensors, {RANKS} ranks, {CORES} cores; medians of {ROUNDS} alternating rounds")
    for name, title in ("agent", "agent"), ("in turn", "safetensors, ranks in turn"), ("at once", "safetensors, ranks at once"):
        print(f"{title:28} {median[name]:.3f} s  (best {min(figures[name]):.3f} s)  {size / median[name] / 1e9:.2f} GB/s")
    print(f"the agent is {min(median['in turn'], median['at once']) / median['agent']:.2f} times as fast as the better of those")
    print(f"its peak memory besides the weights, staging included: {max(figures['private']) / 1e6:.0f} MB")
    print(f"attaching and making every tensor: {median['attach'] * 1e3:.1f} ms, 1/{median['agent'] / median['attach']:.0f} of loading")


if __name__ == "__main__":
    main()
