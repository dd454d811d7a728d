"""Scores the lines that predict.py prints against what was measured, and prints a table of each set of runs.

Error is the mean of |predicted / measured - 1| in a set, and then over the sets. Regret is how much slower the run that was
predicted to be fastest was than the fastest, in the mean over the groups of four or more layouts of one job.
"""

import argparse
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from predict import Json, read_rows

#: The fewest layouts of a group whose ranking counts.
RANKED = 4


@dataclass
class Scores:
    """One set's errors and regrets, as shares."""

    time: list[float] = field(default_factory=list)
    memory: list[float] = field(default_factory=list)
    regret: list[float] = field(default_factory=list)


def error(predicted: float | None, measured: float) -> float:
    """A run with no prediction counts as wholly wrong."""
    return abs((predicted or 0) / measured - 1)


def score(runs: list[Json], lines: list[Json]) -> dict[str, Scores]:
    """Returns the scores by set, of the runs that finished."""
    predictions = {line["id"]: line for line in lines}
    sets: dict[str, Scores] = defaultdict(Scores)
    groups: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)
    for run in runs:
        if run["status"] != "ok":
            continue
        predicted, scores = predictions.get(run["id"], {}), sets[run["set"]]
        if run["peak_gib"] and "peak_gib" in predicted:
            scores.memory.append(error(predicted["peak_gib"], run["peak_gib"]))
        if run["time_trusted"]:
            seconds = predicted.get("step_s")
            scores.time.append(error(seconds, run["step_s"]))
            per_sequence = ((seconds or float("inf")) / run["global_batch"], run["step_s"] / run["global_batch"])
            groups[run["set"], run["group"] or run["id"]].append(per_sequence)
    for (name, _), layouts in groups.items():
        if len(layouts) >= RANKED:
            _, chosen = min(layouts, key=lambda layout: layout[0])
            sets[name].regret.append(chosen / min(measured for _, measured in layouts) - 1)
    return dict(sets)


def overall(sets: dict[str, Scores]) -> tuple[float | None, float | None, float | None]:
    """Returns the errors of time and of memory, and the regret."""
    time = [fmean(scores.time) for scores in sets.values() if scores.time]
    memory = [fmean(scores.memory) for scores in sets.values() if scores.memory]
    return mean(time), mean(memory), mean([regret for scores in sets.values() for regret in scores.regret])


def mean(shares: list[float]) -> float | None:
    return fmean(shares) if shares else None


def print_row(name: str, count: int, shares: list[float | None]) -> None:
    print(f"{name:16}{count:6}", *(f"{'-' if share is None else f'{share:.1%}':>8}" for share in shares))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, metavar="RUNS.jsonl")
    parser.add_argument("predictions", type=Path, metavar="PREDICTIONS.jsonl")
    options = parser.parse_args()
    sets = score(read_rows(options.runs), read_rows(options.predictions))
    print(f"{'set':16}{'timed':>6}", *(f"{heading:>8}" for heading in ("time", "worst", "memory", "worst", "regret")))
    for name, s in sets.items():
        worst_time, worst_memory = max(s.time, default=None), max(s.memory, default=None)
        print_row(name, len(s.time), [mean(s.time), worst_time, mean(s.memory), worst_memory, mean(s.regret)])
    time, memory, regret = overall(sets)
    print_row("all", sum(len(s.time) for s in sets.values()), [time, None, memory, None, regret])


if __name__ == "__main__":
    main()
