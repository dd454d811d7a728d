"""bench/predict.py and bench/score.py, as they are run."""

import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

BENCH = Path(__file__).parents[2] / "bench"
RUN = {
    **{"id": "a", "layers": 4, "hidden": 512, "ffn": 2048, "gated": True, "heads": 8, "kv_heads": 2, "vocab": 1000, "tied": False},
    **{"seq": 256, "global_batch": 32, "micro_batch": 2, "gpu": "H100", "gpus_per_node": 8, "gpu_memory_gib": 80, "nic_gbit_per_gpu": None},
    **{"dp": 2, "tp": 4, "pp": 2, "vp": 1, "cp": 1, "zero": 1, "sp": False, "recompute": "none", "attention": "flash"},
    **{"compiled": False, "tp_overlap": False, "dtype": "bf16", "framework": "Megatron-LM"},
}


def script(name, *arguments):
    return subprocess.run([sys.executable, BENCH / name, *arguments], capture_output=True, text=True, check=True).stdout


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def predict(folder, rows):
    return [json.loads(line) for line in script("predict.py", write(folder / "runs.jsonl", rows), "--keep", folder).splitlines()]


def test_a_line_is_the_commands_answer(tmp_path):
    (line,) = predict(tmp_path, [RUN])
    command = [os.environ["DISTATTRD"], "plan", tmp_path / "0/config.json", "--spec", tmp_path / "0/plan.json", "--json"]
    summary = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["summary"]
    assert line == {"id": "a", "step_s": summary["stepSeconds"], "peak_gib": int(summary["peakBytes"]) / 2**30}
    assert (summary["ranks"], summary["microbatches"]) == (16, 8)


def test_every_kind_of_run_can_be_planned(tmp_path):
    layouts = [{}, {"zero": 3, "sp": True}, {"zero": 2, "cp": 2, "vp": 2}, {"layers": 5}, {"tp": 1, "pp": 1, "zero": 0}]
    models = [{}, {"gated": False}, {"gated": False, "kv_heads": 8, "tied": True, "attention": "unfused", "dtype": "fp16"}]
    ways = [{"recompute": way} for way in ("full", "attention", "selective_op")] + [{"framework": "new", "gpu_memory_gib": 0.001}]
    lines = predict(tmp_path, [RUN | layout | model | way for layout in layouts for model in models for way in ways])
    assert [line for line in lines if "error" in line or not line["step_s"] > 0] == []
    assert len(lines) == 60


def test_a_bad_row_gets_a_reason_and_the_rest_go_on(tmp_path):
    lines = predict(tmp_path, [RUN | {"gpu": "V100"}, RUN | {"recompute": "some"}, RUN | {"global_batch": 30}, RUN])
    assert [line["step_s"] is None for line in lines] == [True, True, True, False]
    assert [text in line["error"] for text, line in zip(["V100", "some", "28 or 32"], lines, strict=False)] == [True] * 3


def test_a_row_with_a_hole_does_not_stop_the_rest(tmp_path):
    lines = predict(tmp_path, [RUN | {"micro_batch": None}, RUN | {"pp": 0}, RUN | {"cp": None, "vp": None}, RUN, RUN | {"dtype": "fp8"}])
    assert ("micro_batch" in lines[0]["error"], lines[1]["step_s"], lines[2]) == (True, None, lines[3])
    assert lines[4] == lines[3] | {"warning": "it is predicted in bf16, and not in fp8"}


def test_the_small_a100_is_known_by_its_name_or_its_memory(tmp_path):
    cards = [("A100-SXM4-40GB", None), ("A100", 40), ("A100", 39.6), ("A100", 80)]
    predict(tmp_path, [RUN | {"gpu": name, "gpu_memory_gib": gib} for name, gib in cards])
    clusters = [json.loads((tmp_path / f"{row}/plan.json").read_text())["cluster"] for row in range(len(cards))]
    assert [cluster.get("memory_rate") for cluster in clusters] == ["1.555TB/s", "1.555TB/s", "1.555TB/s", None]


def test_a_cards_name_is_read_word_by_word(tmp_path):
    cards = {
        "A100-SXM4-80GB": {"gpu": "A100"},
        "H100-HBM2e-500W": {"gpu": "H100", "memory_rate": "2.4TB/s", "power": "500W"},
        "NVIDIA H800": {"gpu": "H100", "nvlink": "200GB/s"},
    }
    lines = predict(tmp_path, [RUN | {"gpu": name} for name in [*cards, "H100-PCIe"]])
    assert ["error" in line for line in lines] == [False, False, False, True]
    for row, card in enumerate(cards.values()):
        assert json.loads((tmp_path / f"{row}/plan.json").read_text())["cluster"] == card | {"gpus_per_node": 8, "memory": "80GiB"}


def scores(runs, predictions):
    return script("score.py", runs, predictions).splitlines()[-1].split()


def test_scores_are_means_over_sets(tmp_path):
    def run(name, group, seconds):
        return {"id": name, "set": group, "group": group, "status": "ok", "time_trusted": True, "global_batch": 1, "step_s": seconds}

    runs = [run(f"a{n}", "a", seconds) | {"peak_gib": None} for n, seconds in enumerate([1, 2, 4, 8])]
    runs += [run("b", "b", 1) | {"peak_gib": 10}, run("c", "b", 1) | {"status": "failed"}]
    predicted = {"a0": 2, "a1": 1, "a2": 4, "a3": 8, "b": 1.125}
    lines = [{"id": name, "step_s": seconds, "peak_gib": 9} for name, seconds in predicted.items()]
    assert scores(write(tmp_path / "runs", runs), write(tmp_path / "lines", lines)) == ["all", "5", "25.0%", "-", "10.0%", "-", "100.0%"]


@pytest.mark.skipif("DISTATTR_CORPUS" not in os.environ, reason="DISTATTR_CORPUS is not set")
def test_the_constants_still_fit_the_published_runs(tmp_path):
    with gzip.open(Path(os.environ["DISTATTR_CORPUS"]) / "data/runs/runs.jsonl.gz", "rt") as lines:
        finished = [run for run in map(json.loads, lines) if run["status"] == "ok"]
    sample = []
    for name in sorted({run["set"] for run in finished}):
        own = [run for run in finished if run["set"] == name]
        sample += own[:: 1 + len(own) // 50]
    predictions = write(tmp_path / "lines", predict(tmp_path, sample))
    _, _, time, _, memory, _, _ = scores(tmp_path / "runs.jsonl", predictions)
    assert float(time.rstrip("%")) < 10
    assert float(memory.rstrip("%")) < 10
