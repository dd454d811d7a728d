"""A gloo thread that outlives its script can abort the process, but seldom does. So this looks for the thread."""

import subprocess
import sys

COUNT_GLOO_THREADS = """
import os, pathlib, runpy, sys
import torch.distributed as dist

destroy = dist.destroy_process_group

def counting():
    before = len(os.listdir("/proc/self/task"))
    destroy()
    pathlib.Path("ended-" + os.environ["RANK"]).write_text(str(before - len(os.listdir("/proc/self/task"))))

dist.destroy_process_group = counting
runpy.run_path(sys.argv[1], run_name="__main__")
"""


def test_the_training_example_ends_its_groups_threads(root, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "count.py").write_text(COUNT_GLOO_THREADS)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run([*launch, "count.py", root / "examples/train/train.py"], cwd=tmp_path, check=True, timeout=300)
    ended = [int((tmp_path / f"ended-{rank}").read_text()) for rank in range(2)]
    assert min(ended) > 0, ended
