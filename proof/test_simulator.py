"""Checks that the proof fails when a program is wrong, and that it runs what the command prints."""

import copy
import json

import pytest
import whole
from test_onnx_graphs import LOOP, parse

SPEC = {"mesh": "pp=2,x=2", "pipeline": {"axis": "pp"}, "shard": {"x": "[x, _]"}}


@pytest.fixture(scope="module")
def model():
    return parse(LOOP)


@pytest.fixture
def programs(model, lower):
    programs = lower(model, SPEC)[1]
    whole.prove(model, SPEC["mesh"], programs)
    return programs


def steps(program, kind):
    return [step for route in program["routes"] for step in route["steps"] if step["kind"] == kind]


def test_dropping_any_collective_fails(model, programs):
    last = programs[-1]
    dropped = 0
    for ends in sorted({(route["from"], route["to"]) for route in last["routes"] if any(step["group"] for step in route["steps"])}):
        broken = copy.deepcopy(programs)
        for route in (route for program in broken for route in program["routes"] if (route["from"], route["to"]) == ends):
            route["steps"] = [step for step in route["steps"] if not step["group"]]
        with pytest.raises(AssertionError, match="it is off by|, not \\("):
            whole.prove(model, SPEC["mesh"], broken)
        dropped += 1
    assert dropped >= 4


@pytest.mark.parametrize("kind", ["all_gather", "all_reduce", "send"])
def test_a_call_that_one_rank_skips_does_not_meet(kind, model, programs):
    skipper = programs[0 if kind == "send" else -1]
    for route in skipper["routes"]:
        route["steps"] = [step for step in route["steps"] if step["kind"] != kind]
    with pytest.raises(AssertionError, match="do not meet|rank 3 has .* as"):
        whole.prove(model, SPEC["mesh"], programs)


def test_calls_with_other_reductions_do_not_meet(model, programs):
    steps(programs[-1], "all_reduce")[0]["reduce"] = "min"
    with pytest.raises(AssertionError, match="do not meet"):
        whole.prove(model, SPEC["mesh"], programs)


@pytest.mark.parametrize("kind", ["all_gather", "all_reduce", "send"])
def test_miscounted_bytes_fail(kind, model, programs):
    step = steps(programs[-1], kind)[0]
    step["recvBytes"] = str(int(step["recvBytes"]) + 4)
    with pytest.raises(AssertionError, match="bytes in"):
        whole.prove(model, SPEC["mesh"], programs)


def test_the_command_prints_the_same_programs(model, programs, distattrd, tmp_path):
    (tmp_path / "m.onnx").write_bytes(model.file)
    (tmp_path / "plan.json").write_text(json.dumps(SPEC))
    for rank, program in enumerate(programs):
        printed = distattrd("lower", tmp_path / "m.onnx", "--spec", tmp_path / "plan.json", "--rank", rank)
        assert {**printed, "spec": None} == {**program, "spec": None}
