"""Proves plans of small ONNX graphs: fused weights, sequences, branches and loops, with and without a pipeline."""

import numpy as np
import onnx
import pytest
from notation import Mesh, random_sharding
from onnx import numpy_helper
from onnx_model import OnnxModel
from plans import MESHES, random_plan, some_variables
from simulator import operands
from whole import Run

FUSED = """
g (float[4,6] x, float[6,24] w_qkv, float[6,16] w_gate_up) => (q, k, v, first, both) <int64[3] sizes = {12, 8, 4},
        int64 half = {8}, int64 zero = {0}, int64 one = {1}, int64[1] from = {12}, int64[1] to = {20}, int64[1] axis = {1}> {
    fused = MatMul(x, w_qkv)
    q, k, v = Split<axis=1>(fused, sizes)
    first = Slice(fused, from, to, axis)
    wide = MatMul(x, w_gate_up)
    pieces = SplitToSequence<axis=1>(wide, half)
    gate = SequenceAt(pieces, zero)
    up = SequenceAt(pieces, one)
    both = Concat<axis=1>(gate, up, q)
}"""

SEQUENCES = """
g (float[4,6] x, float[6,6] w1, float[2,6] w2) => (y, row, count, joined) <int64[2] sizes = {2, 4}, int64 zero = {0}, int64 last = {-1}> {
    a = MatMul(x, w1)
    pieces = SplitToSequence<axis=1>(a, sizes)
    rows = SplitToSequence<axis=0, keepdims=0>(a)
    narrow = SequenceAt(pieces, zero)
    b = MatMul(narrow, w2)
    row = SequenceAt(rows, last)
    wide = SequenceAt(pieces, last)
    y = MatMul(wide, b)
    count = SequenceLength(rows)
    joined = ConcatFromSequence<axis=1>(pieces)
}"""

BRANCHES = """
g (float[4,6] x, float[6,6] w1, float[6,6] w2, float[6,6] w3) => (y, z) <float zero = {0}> {
    a = MatMul(x, w1)
    b = MatMul(a, w2)
    total = ReduceSum<keepdims=0>(b)
    yes = Greater(total, zero)
    no = Not(yes)
    y = If(yes) <then_branch = t () => (out) {
        t_product = MatMul(a, w3)
        out = Softmax<axis=0>(t_product)
    }, else_branch = e () => (out) {
        e_shape = Shape(a)
        e_row = ReduceMax<axes=[0]>(b)
        out = Expand(e_row, e_shape)
    }>
    z = If(no) <then_branch = t () => (u_out) {
        u_product = MatMul(y, w3)
        u_out = If(yes) <then_branch = t () => (n_out) { n_out = Neg(a) }, else_branch = e () => (m_out) { m_out = Mul(a, u_product) }>
    }, else_branch = e () => (f_out) {
        f_soft = Softmax<axis=1>(a)
        f_out = Add(f_soft, y)
    }>
}"""

LOOP = """
g (float[4,6] x, float[6,6] w1, float[6,6] w2, float[6,6] w3) => (y, sums) <int64 count = {3}, bool go = {1}, float limit = {1000}> {
    a = MatMul(x, w1)
    b = MatMul(a, w2)
    whole = Softmax<axis=0>(b)
    h, other, sums = Loop(count, go, b, whole) <body = body (int64 i, bool running, state, kept) => (again, next, swapped, sum) {
        product = MatMul(state, w3)
        mixed = Add(product, a)
        row = Gather(a, i)
        shifted = Add(mixed, row)
        next = Softmax<axis=0>(shifted)
        swapped = Sub(state, kept)
        sum = ReduceMean<axes=[0], keepdims=0>(mixed)
        top = ReduceMax<keepdims=0>(next)
        again = Less(top, limit)
    }>
    y = Add(h, other)
}"""

SIZES = """
g (float[2,1,6] x, float[6,6] w1, float[6,6] w2) => (y, count, places, picked) <int64[2] flat = {0, -1}, float zero = {0}> {
    a = MatMul(x, w1)
    positive = Greater(a, zero)
    found = NonZero(positive)
    squeezed = Squeeze(a)
    b = MatMul(squeezed, w2)
    shape = Shape(a)
    ones = ConstantOfShape<value = float[1] {1}>(shape)
    sum = Add(ones, b)
    y = Reshape(sum, flat)
    count = Shape(found)
    places = CastLike(found, b)
    best = ArgMax<axis=1>(b)
    picked = Gather<axis=1>(y, best)
}"""

CHAIN = """
g (float[4,6] x, float[6,6] w) => (y) {
    a = MatMul(x, w)
    b = Tanh(a)
    y = Mul(a, b)
}"""


def parse(text):
    """The inputs whose names start with w become weights."""
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 17]>' + text)
    rng = np.random.default_rng(2)
    feeds = {}
    for info in list(model.graph.input):
        value = rng.normal(0, 0.5, [dim.dim_value for dim in info.type.tensor_type.shape.dim]).astype(np.float32)
        if info.name.startswith("w"):
            model.graph.initializer.append(numpy_helper.from_array(value, info.name))
            model.graph.input.remove(info)
        else:
            feeds[info.name] = value
    return OnnxModel(model, feeds)


def test_fused_weights_and_sequences(prove):
    run = prove(parse(FUSED), {"mesh": "tp=4", "shard": {"w_qkv": "[_, 12@tp + 8@tp + 4@tp:2]", "w_gate_up": "[_, tp(blocks=2)]"}})
    assert run.summary["collectives"] == []
    assert len(run.cut_ops()) == 8


# Each graph, with the computed tensors that may be given a sharding. Of those that are one value of a body, only one may.
GRAPHS = {
    "fused": (FUSED, "fused q k v first wide gate up both"),
    "sequences": (SEQUENCES, "a narrow b row wide y"),
    "branches": (BRANCHES, "a b y t_product e_row z u_product f_soft"),
    "loop": (LOOP, "a h other product mixed row shifted y"),
    "sizes": (SIZES, "a positive squeezed b ones sum y best picked"),
}


@pytest.mark.parametrize("graph", GRAPHS)
def test_graphs_under_random_shardings(graph, prove):
    text, computed = GRAPHS[graph]
    model = parse(text)
    free = {*computed.split(), *(name for name in model.given if name[0] in "wx")}
    rng = np.random.default_rng(5)
    features = set()
    for mesh in MESHES * 8:
        shapes = {name: shape for name, shape in some_variables(model, rng, 0.5, 0.25).items() if name in free}
        features.update(prove(model, random_plan(mesh, shapes, rng, ["x"])).features())
    assert features >= {"send", "all_gather", "all_reduce", "empty shard"}


@pytest.mark.parametrize("text", [BRANCHES, LOOP], ids=["branches", "loop"])
def test_a_body_reads_an_earlier_stage_and_has_collectives(text, prove):
    run = prove(parse(text), {"mesh": "pp=2,x=2", "pipeline": {"axis": "pp"}, "shard": {"x": "[x, _]"}})
    last = run.ranks[-1]
    inside = [instruction for op in last.ops_run for block in op["blocks"] for instruction in block["instructions"]]
    received = {i["move"]["output"] for i in last.program["instructions"] if "move" in i and not i["move"]["input"]}
    assert any("op" in i and received & set(operands(i["op"]["op"], "inputs")) for i in inside)
    assert any(step["group"] for i in inside if "move" in i for step in last.program["routes"][i["move"]["route"]]["steps"])


@pytest.mark.parametrize(
    ("axes", "ids"), [("x=2", [3, 1]), ("x=3", [0, 2, 3]), ("x=4", [2, 0, 3, 1]), ("x=2,y=2", [3, 2, 1, 0]), ("x=1", [2])]
)
def test_ops_on_a_mesh_of_another_grid(axes, ids, lower):
    """The notation knows only one mesh, so here the results alone are checked."""
    model = parse(CHAIN)
    other = {"axes": axes, "processIds": ids}
    rng = np.random.default_rng(6)
    for _ in range(8):
        spec = random_plan("x=2,y=2", {"x": (4, 6), "a": (4, 6), "y": (4, 6)}, rng, ["x"])
        spec["process_ids"] = [0, 1, 2, 3]
        attr = {"processMesh": other, "sharding": random_sharding((4, 6), Mesh(axes), rng)}
        spec["overrides"] = [{"op": "1", "opAttr": {"processMesh": other}}, {"tensor": "b", "tensorAttr": attr}]
        run = Run(model, spec["mesh"], lower(model, spec)[1])
        run.start(rng)
        run.run()
        run.check_results()
        run.check_bytes()
        assert "send" in run.features()


ATTENTION = """
g (float[1,4,16,2] q, float[1,4,16,2] k, float[1,4,16,2] v, float[16,16] mask) => (y) {
    keys = Transpose<perm=[0,1,3,2]>(k)
    scores = MatMul(q, keys)
    masked = Add(scores, mask)
    weights = Softmax(masked)
    mixed = MatMul(weights, v)
    y = Relu(mixed)
}"""


def test_written_out_attention_trades_its_sequence_for_heads(prove):
    run = prove(parse(ATTENTION), {"mesh": "cp=4", "shard": {"{q,k,v}": "[_, _, cp, _]", "mask": "[_, _]"}})
    assert run.ranks[0].type_of("weights")["sharding"] == "[_, cp, _, _]"
    assert "all_to_all" in run.features() and "all_gather" not in run.features()
