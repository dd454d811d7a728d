"""Predicts the step time and peak memory of published training runs, and prints a line of JSON for each.

Each row of RUNS.jsonl, which may be gzipped, becomes a config.json and a plan file for `distattrd plan`. This file only
says what a run was in those terms: every figure is the command's. docs/time.md has the rows' fields.
The command is DISTATTRD, or else this checkout's bin/distattrd, or else the one on PATH.
"""

import argparse
import gzip
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = dict[str, Any]

#: The exit status of a plan that was made, but does not fit.
DOES_NOT_FIT = 3
GIB = 2**30

#: How cards differ from a preset, as their owners describe them, by a word in the card's name.
CARDS: dict[str, Json] = {
    **{name: {"gpu": name} for name in ("A100", "H100", "H200", "B200")},
    "A800": {"gpu": "A100", "nvlink": "200GB/s"},
    "H800": {"gpu": "H100", "nvlink": "200GB/s"},
}
#: The rate of an H100 that has the older memory.
HBM2E_RATE = "2.4TB/s"
#: The A100 of 40 GB has slower memory than the preset, by its datasheet.
SMALL_A100_RATE = "1.555TB/s"
SMALL_A100_GIB = 40
DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
#: What a field is taken to be if a row leaves it out, or has null.
USUAL: Json = {"gpus_per_node": 8, "vp": 1, "cp": 1, "zero": 0, "sp": False, "compiled": False, "tp_overlap": False}
#: The product's preset for each framework, by a word in its name. The first match wins.
FRAMEWORKS = {
    "deepspeed": "megatron-deepspeed",
    "nanotron": "nanotron",
    "torchtitan": "torchtitan",
    "composer": "composer",
    "foundry": "composer",
    "megatron": "megatron",
    "fsdp": "torchtitan",
    "": "megatron",
}


@dataclass(frozen=True)
class Names:
    """What a family calls its parts, and how Megatron cuts each weight."""

    layers: str
    #: For each pattern, what cuts each dim: "tp", the axes for keys and values, or nothing.
    cuts: dict[str, list[str]]
    #: The modules that run again when every other product's result is kept.
    alternate: list[str]


LLAMA = Names(
    "model.layers",
    {
        "*.{q,gate,up}_proj.weight": ["tp", ""],
        "*.{k,v}_proj.weight": ["{kv}", ""],
        "*.{o,down}_proj.weight": ["", "tp"],
        "{model.embed_tokens,lm_head}.weight": ["tp", ""],
    },
    ["*layernorm", "*.{k,o,up}_proj"],
)
GPT2 = Names(
    "transformer.h",
    {
        "*.c_attn.weight": ["", "tp(blocks=3)"],
        "*.c_fc.weight": ["", "tp"],
        "*.c_proj.weight": ["tp", ""],
        "{transformer.wte,lm_head}.weight": ["tp", ""],
    },
    ["*.ln_{1,2}", "*.c_proj"],
)


def framework_of(run: Json) -> str:
    return next(preset for word, preset in FRAMEWORKS.items() if word in run["framework"].lower())


def names_of(run: Json) -> Names:
    return LLAMA if run["gated"] or run["kv_heads"] != run["heads"] else GPT2


def config_of(run: Json) -> Json:
    shared = {
        "vocab_size": run["vocab"],
        "tie_word_embeddings": run["tied"],
        "torch_dtype": DTYPES.get(run["dtype"], "bfloat16"),
    }
    if names_of(run) is GPT2:
        # Those who ran attention unfused also kept GPT-2's dropout.
        dropout = {} if run["attention"] == "unfused" else dict.fromkeys(["attn_pdrop", "resid_pdrop", "embd_pdrop"], 0)
        sizes = {"n_layer": run["layers"], "n_embd": run["hidden"], "n_inner": run["ffn"], "n_head": run["heads"]}
        return {"model_type": "gpt2", "n_positions": run["seq"], **sizes, **dropout, **shared}
    return {
        "model_type": "llama",
        "num_hidden_layers": run["layers"],
        "hidden_size": run["hidden"],
        # No family has grouped queries without a gate. Three matrices then stand in for two of as many elements.
        "intermediate_size": run["ffn"] if run["gated"] else run["ffn"] * 2 // 3,
        "num_attention_heads": run["heads"],
        "num_key_value_heads": run["kv_heads"],
        "max_position_embeddings": run["seq"],
        **shared,
    }


def card_of(name: str) -> Json:
    """Reads a name such as A100-SXM4-80GB or H100-HBM2e-500W. One that has no known word is left for the command to refuse."""
    words = re.split(r"[-_ ]", name.upper())
    card = dict(next((CARDS[word] for word in words if word in CARDS), {"gpu": name}))
    if "PCIE" in words or "NVL" in words:
        raise ValueError(f"the presets are SXM parts, which {name} is not")
    if card["gpu"] == "H100" and "HBM2E" in words:
        card["memory_rate"] = HBM2E_RATE
    if card["gpu"] == "A100" and "40GB" in words:
        card |= {"memory": "40GB", "memory_rate": SMALL_A100_RATE}
    for word in words:
        if re.fullmatch(r"\d+W", word):
            card["power"] = word
    return card


def cluster_of(run: Json) -> Json:
    cluster = {"gpus_per_node": run["gpus_per_node"], **card_of(run["gpu"])}
    if run.get("gpu_memory_gib"):
        cluster["memory"] = f"{run['gpu_memory_gib']}GiB"
        if cluster["gpu"] == "A100" and run["gpu_memory_gib"] <= SMALL_A100_GIB:
            cluster["memory_rate"] = SMALL_A100_RATE
    if run.get("nic_gbit_per_gpu"):
        cluster["network"] = f"{run['nic_gbit_per_gpu']}Gbit/s"
    return cluster


def starts_of(run: Json) -> range:
    """Returns the first layer of each part of the pipeline but the first, if all have as many, as in Megatron."""
    each, left = divmod(run["layers"], run["pp"] * run["vp"])
    return range(0) if left or framework_of(run) == "nanotron" else range(each, run["layers"], each)


def shardings_of(run: Json) -> dict[str, str]:
    names, whole_weights = names_of(run), run["zero"] < 3
    # Ranks share a key head if there are fewer of those than ranks.
    ways = math.gcd(run["tp"], run["kv_heads"])
    kv = "tp" if ways == run["tp"] else f"tp:{ways}" if ways > 1 else ""
    shard = {"{input_ids,labels}": "[dp, cp]"}
    for pattern, cuts in names.cuts.items():
        rows, columns = (cut.format(kv=kv) for cut in cuts)
        if not whole_weights:
            rows = f"{rows}/dp/cp".lstrip("/")
        shard[pattern] = f"[{rows or '_'}, {columns or '_'}]"
    if run["sp"]:
        shard[f"{names.layers}.*:input"] = shard[f"{names.layers}.*:output"] = "[dp, cp*tp, _]"
    elif run["tp"] > 1 and starts_of(run):
        # Each rank sends only a part of what all hold, and the next stage gathers those.
        shard |= {f"{names.layers}.{layer - 1}:output": "[dp, cp*tp, _]" for layer in starts_of(run)}
        shard[f"{names.layers}.*:output"] = "[dp, cp, _]"
    return shard


def pipeline_of(run: Json) -> Json:
    splits = [f"{names_of(run).layers}.{layer}.*" for layer in starts_of(run)]
    return {"axis": "pp", "chunks": run["vp"], **({"split_before": splits} if splits else {"balance": "flops"})}


def recomputed_of(run: Json) -> list[str]:
    names = names_of(run)
    return {"none": [], "full": [f"{names.layers}.*"], "attention": ["*.core"], "selective_op": names.alternate}[run["recompute"]]


def plan_of(run: Json) -> Json:
    framework = framework_of(run)
    plan: Json = {
        "mesh": ",".join(f"{axis}={run[axis]}" for axis in ("pp", "dp", "cp", "tp")),
        "cluster": cluster_of(run),
        "framework": {"name": framework, "overlap": {"activations": run["tp_overlap"]}},
        "model": {"attention": "unfused" if run["attention"] == "unfused" else "fused"},
        "dims": {"batch": run["micro_batch"] * run["dp"], "seq": run["seq"]},
        "global_batch": run["global_batch"],
        "optimizer": {"kind": "adamw"},
        "shard": shardings_of(run),
        "recompute": recomputed_of(run),
    }
    if run["framework"].startswith("Megatron-LM"):
        # Unlike NeMo, it overlaps these only if it is asked to.
        plan["framework"]["overlap"] |= {"gradients": False, "weights": False}
    if framework == "nanotron" and run["zero"]:
        # With ZeRO and float32 gradients, it sums them itself after the last microbatch, and not through DDP.
        plan["framework"]["overlap"]["gradients"] = False
    if framework == "megatron" and run["attention"] != "unfused":
        plan["model"]["loss"] = "fused"
    if run["compiled"]:
        plan["framework"]["fusion"] = True
    if run["dtype"] != "fp16" and framework != "composer":
        plan["precision"] = {"reduce": "float32"}
    if run["zero"] == 3:
        plan["fsdp"] = ["dp", "cp"]
    elif run["zero"]:
        plan["optimizer"] |= {"shard": ["dp", "cp"], "stage": run["zero"]}
    if run["pp"] > 1:
        plan["pipeline"] = pipeline_of(run)
    return plan


def find_command() -> str:
    built = Path(__file__).resolve().parents[1] / "bin" / "distattrd"
    command = shutil.which(os.environ.get("DISTATTRD") or (str(built) if built.exists() else "distattrd"))
    if command is None:
        sys.exit("the distattrd command was not found; run make build, or set DISTATTRD")
    return command


def predict(command: str, run: Json, folder: Path) -> Json:
    """Returns a run's line. If it cannot be planned, its figures are null and `error` says why."""
    failed = {"id": run.get("id"), "step_s": None, "peak_gib": None}
    run = USUAL | {field: value for field, value in run.items() if value is not None}
    try:
        files = {"config.json": config_of(run), "plan.json": plan_of(run)}
    except KeyError as key:
        return {**failed, "error": f"the row lacks the field, or has the unknown setting, {key}"}
    except (TypeError, ValueError, ZeroDivisionError, AttributeError) as error:
        return {**failed, "error": f"the row cannot be read: {error}"}
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=1))
    arguments = [command, "plan", str(folder / "config.json"), "--spec", str(folder / "plan.json"), "--json"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=False)
    if done.returncode not in (0, DOES_NOT_FIT):
        return {**failed, "error": done.stderr.strip()}
    summary = json.loads(done.stdout)["summary"]
    line = {"id": run.get("id"), "step_s": summary["stepSeconds"], "peak_gib": int(summary["peakBytes"]) / GIB}
    if run["dtype"] not in DTYPES:
        line["warning"] = f"it is predicted in bf16, and not in {run['dtype']}"
    return line


def read_rows(path: Path) -> list[Json]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as lines:
        return [json.loads(line) for line in lines if line.strip()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, metavar="RUNS.jsonl")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave each row's files in FOLDER/N, counting rows from 0")
    options = parser.parse_args()
    command, runs = find_command(), read_rows(options.runs)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        root = options.keep or Path(scratch)
        for line in pool.map(lambda n: predict(command, runs[n], root / str(n)), range(len(runs))):
            print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
