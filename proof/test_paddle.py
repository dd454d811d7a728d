"""Paddle is not run. These check the arguments that one rank's Paddle ops get, against values worked out from its shards."""

import json

import pytest
from simulator import attribute, operands


def slots(text):
    return [{"name": name, "vars": names.split(",")} for name, names in (slot.split("=") for slot in text.split())]


def op(op_type, inputs, outputs, **attrs):
    values = {name: {"ints": {"values": value}} if isinstance(value, list) else {"int": value} for name, value in attrs.items()}
    return {"type": op_type, "inputs": slots(inputs), "outputs": slots(outputs), "attrs": values}


INPUTS = {"x": [5, 12], "column": [5, 1], "table": [10, 12], "image": [2, 8, 4, 4], "filter": [8, 2, 1, 1], "ids": [5], "labels": [5, 1]}
FUSED = {"x": "[_, 4@tp + 8@tp]"}
COLUMNS = {"y": "[_, tp]"}
ROWS = {"table": "[tp, _]"}


@pytest.fixture
def last_op(distattrd, tmp_path):
    """Lowers some ops for the second of two ranks. Returns the last, and its attributes with the slots that hold sizes."""

    def run(ops, shard):
        inputs = {name: shape for name, shape in INPUTS.items() if any(name in operands(o, "inputs") for o in ops)}
        dtypes = {"ids": "int64", "labels": "int64"}
        variables = [{"name": name, "dtype": dtypes.get(name, "float32"), "shape": s, "role": "input"} for name, s in inputs.items()]
        variables += [{"name": name} for o in ops for name in operands(o, "outputs")]
        (tmp_path / "m.json").write_text(json.dumps({"vars": variables, "ops": ops}))
        (tmp_path / "plan.json").write_text(json.dumps({"mesh": "tp=2", "shard": shard}))
        program = distattrd("lower", tmp_path / "m.json", "--spec", tmp_path / "plan.json", "--rank", 1)
        local = [instruction["op"] for instruction in program["instructions"] if "op" in instruction][-1]
        constants = {value["name"]: attribute({"ints": value["constant"]}) for value in program["values"] if "constant" in value}
        arguments = {slot["name"]: constants.get(slot["vars"][0], slot["vars"][0]) for slot in local["op"]["inputs"]}
        return local, arguments | {name: attribute(value) for name, value in local["op"]["attrs"].items()}

    return run


def sizes(*values):
    return op("pd_op.full_int_array", "", "0=sizes", value=list(values))


@pytest.mark.parametrize(
    ("ops", "shard", "want"),
    [
        ([op("reshape2", "X=x", "Out=y", shape=[0, -1, 3])], {"x": "[_, tp]"}, {"shape": [5, 2, 3]}),
        ([op("split", "X=x", "Out=y,z", axis=1, num=0, sections=[4, -1])], FUSED, {"sections": [2, 4]}),
        ([op("slice", "Input=x", "Out=y", axes=[1], starts=[-8], ends=[1000])], FUSED, {"starts": [2], "ends": [6]}),
        ([op("expand_v2", "X=column", "Out=y", shape=[-1, 12])], COLUMNS, {"shape": [5, 6]}),
        ([op("fill_constant", "", "Out=y", shape=[5, 12])], COLUMNS, {"shape": [5, 6]}),
        ([op("conv2d", "Input=image Filter=filter", "Output=y", groups=4)], {"image": "[_, tp, _, _]"}, {"groups": 2}),
        ([op("lookup_table_v2", "W=table Ids=ids", "Out=y", padding_idx=7)], ROWS, {"padding_idx": 2}),
        ([op("pd_op.embedding", "0=ids 1=table", "0=y", padding_idx=2)], ROWS, {"padding_idx": -1}),
        ([sizes(-1, 12), op("pd_op.expand", "0=column 1=sizes", "0=y")], COLUMNS, {"1": [5, 6]}),
        ([sizes(1), op("pd_op.split_with_num", "0=x 1=sizes", "0=y,z", num=2)], {"x": "[_, tp(blocks=2)]"}, {"1": [3, 3], "2": [1]}),
    ],
)
def test_local_arguments(ops, shard, want, last_op):
    _, arguments = last_op(ops, shard)
    assert {name: arguments[name] for name in want} == want


def test_only_the_forward_cross_entropy_exchanges_statistics(last_op):
    forward, _ = last_op([op("softmax_with_cross_entropy", "Logits=x Label=labels", "Softmax=y Loss=z")], {"x": "[_, tp]"})
    backward, _ = last_op(
        [op("softmax_with_cross_entropy_grad", "Softmax=x Label=labels Loss@GRAD=column", "Logits@GRAD=y")], {"x": "[_, tp]"}
    )
    assert forward["statistics"]["kind"] == "softmax"
    assert "statistics" not in backward
    assert backward["lookups"][0]["held"] == [{"start": "6", "stop": "12"}]


@pytest.mark.parametrize(("shape", "gathered"), [([1], False), ([12], True)])
def test_values_in_an_attribute_are_set_in_the_whole_tensor(shape, gathered, last_op):
    write = op("set_value", "Input=x", "Out=y", axes=[0], starts=[0], ends=[1], steps=[1], shape=shape, int64_values=list(range(*shape)))
    _, arguments = last_op([write], {"x": "[_, tp]"})
    assert (arguments["Input"] != "x") == gathered
