"""Proves the ONNX rules by numbers: each op of a completed program runs on every
rank's local shards, and the results must be the shards that its attribute claims."""

import gzip
import pathlib
import zlib

import numpy as np
import onnx
import onnx_local
import pytest
from notation import Mesh, entries, random_sharding
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from safetensors.numpy import load_file

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


def prove(model, program, values, rng):
    """Checks every shape and every op, and returns the types of the ops that ran cut."""
    opset = next(o.version for o in model.opset_import if o.domain == "")
    mesh = Mesh(program["meshes"][0]["axes"])
    for var in program["vars"]:
        shape = [int(size) for size in var.get("shape", [])]
        if var.get("dtype") and not var.get("unranked") and -1 not in shape and not isinstance(values[var["name"]], list):
            assert list(np.shape(values[var["name"]])) == shape, var["name"]
    cut = []
    for node, op in zip(model.graph.node, program["ops"], strict=True):
        needs, gives = entries(op, "inputs", mesh), entries(op, "outputs", mesh)
        if op.get("blocks") or not any(s and s.is_cut for s in needs + gives):
            continue
        try:
            prove_op(node, opset, op["distAttr"]["implType"], needs, gives, values, model, mesh, rng)
        except Exception as error:
            raise AssertionError(f"{node.op_type} {[s and s.text for s in needs]} -> {[s and s.text for s in gives]}") from error
        cut.append(node.op_type)
    return cut


def prove_op(node, opset, impl, needs, gives, values, model, mesh, rng):
    if "Sequence" in node.op_type:
        return prove_sequence(node, needs[0], gives[0], values, model, mesh, rng)
    wholes = [np.asarray(values[name]) if name else None for name in node.input]
    results = [np.asarray(values[name]) if name else None for name in node.output]
    scattered = [s.scatter(whole, rng) if s else [None] * len(mesh.ranks) for s, whole in zip(needs, wholes, strict=True)]
    local = []
    for i, rank in enumerate(mesh.ranks):
        expected = [s.shard(whole, rank) if s else None for s, whole in zip(gives, results, strict=True)]
        if all(e is None or e.size == 0 for e in expected):
            local.append(expected)  # nothing to compute
            continue
        held = needs[0].indexes(wholes[0].shape, rank)
        local.append(onnx_local.run(node, opset, impl, [s[i] for s in scattered], wholes, held, [np.shape(e) for e in expected]))
    for k, (sharding, whole) in enumerate(zip(gives, results, strict=True)):
        if sharding:
            rough = any(t is not None and t.dtype.itemsize < 4 and t.dtype.kind in "fV" for t in [*wholes, whole])
            sharding.check([np.asarray(outputs[k]) for outputs in local], whole, 3e-2 if rough else 1e-4)
    return None


def prove_sequence(node, need, give, values, model, mesh, rng):
    """A sequence is sharded as the tensor that it was split from, so a piece is a stretch of each rank's shard."""
    split = next(n for n in model.graph.node if n.op_type == "SplitToSequence" and n.output[0] in [*node.input, *node.output])
    whole, axis = values[split.input[0]], onnx_local.attribute(split, "axis", 0)
    local = need.scatter(whole, rng)
    if node is split:
        return give.check(local, whole, 1e-4)
    edges = np.cumsum([0] + [piece.shape[axis] for piece in values[split.output[0]]])
    k = int(values[node.input[1]]) % (len(edges) - 1)
    bounds = [np.searchsorted(need.indexes(whole.shape, rank)[axis], edges[k : k + 2]) for rank in mesh.ranks]
    pieces = [np.take(tensor, range(*bound), axis) for tensor, bound in zip(local, bounds, strict=True)]
    return give.check(pieces, values[node.output[0]], 1e-4)


def run_whole(model, feeds):
    return ReferenceEvaluator(model).run(None, feeds, intermediate=True)


TENSOR = {"*.{q,k,v,gate,up}_proj.weight": "[tp, _]", "*.{o,down}_proj.weight": "[_, tp]", "lm_head.weight": "[tp, _]"}
PLANS = {
    "tensor": {"mesh": "tp=2", "shard": TENSOR},
    "vocabulary": {"mesh": "tp=2", "shard": {"*embed_tokens.weight": "[tp, _]", **TENSOR}},
    "shared heads": {"mesh": "tp=4", "shard": {"*.{k,v}_proj.weight": "[tp:2, _]", **TENSOR}},
    "through heads": {"mesh": "tp=8", "shard": TENSOR},
    "uneven": {"mesh": "tp=3", "shard": {"*.{q,k,v}_proj.weight": "[tp(unit=16 balanced), _]", **TENSOR}},
    "data": {"mesh": "dp=2", "shard": {"input_ids": "[dp, _]"}},
    "data and tensor": {"mesh": "dp=2,tp=2", "shard": {"input_ids": "[dp, _]", **TENSOR}},
    "fsdp": {"mesh": "dp=2", "fsdp": ["dp"], "shard": {"input_ids": "[dp, _]", "*{_proj,embed_tokens,lm_head}.weight": "[dp, _]"}},
    "sequence": {"mesh": "tp=2", "shard": {"embedding": "[_, tp, _]", **TENSOR}},
    "context": {"mesh": "sp=4", "shard": {"input_ids": "[_, sp]"}},
}


def fill(model, weights, rng):
    """Gives the initializers whose data is elsewhere their values."""
    for tensor in model.graph.initializer:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            value = weights.get(tensor.name, rng.normal(0, 0.1, tensor.dims).astype(dtype))
            tensor.CopyFrom(numpy_helper.from_array(value, tensor.name))


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("file", ["tiny-llama.onnx.gz", "tiny-llama.opt.onnx.gz", "tiny-llama.opset23.onnx.gz"])
def test_tiny_llama(file, plan, testdata, complete):
    rng = np.random.default_rng(1)
    model = onnx.load_from_string(gzip.decompress((testdata / file).read_bytes()))
    fill(model, load_file(testdata / "tiny-llama.safetensors"), rng)
    program, report = complete(testdata / file, PLANS[plan])
    assert report["summary"]["opsWithoutRule"] == 0
    cut = prove(model, program, run_whole(model, {"input_ids": rng.integers(0, 256, (2, 16))}), rng)
    assert cut.count("MatMul") >= 15


def test_fused_weights_and_sequences(complete, tmp_path):
    model = onnx.parser.parse_model(
        """
        <ir_version: 10, opset_import: ["": 20]>
        g (float[4,6] x, float[6,24] qkv, float[6,16] gate_up) => (q, k, v, first, both) <int64[3] sizes = {12, 8, 4},
                int64 half = {8}, int64 zero = {0}, int64 one = {1}, int64[1] from = {12}, int64[1] to = {20}, int64[1] axis = {1}> {
            fused = MatMul(x, qkv)
            q, k, v = Split<axis=1>(fused, sizes)
            first = Slice(fused, from, to, axis)
            wide = MatMul(x, gate_up)
            pieces = SplitToSequence<axis=1>(wide, half)
            gate = SequenceAt(pieces, zero)
            up = SequenceAt(pieces, one)
            both = Concat<axis=1>(gate, up, q)
        }""".replace("(q, k, v, first, both)", "(float[?,?] q, float[?,?] k, float[?,?] v, float[?,?] first, float[?,?] both)")
    )
    onnx.save(model, tmp_path / "m.onnx")
    shard = {"qkv": "[_, 12@tp + 8@tp + 4@tp:2]", "gate_up": "[_, tp(blocks=2)]"}
    program, report = complete(tmp_path / "m.onnx", {"mesh": "tp=4", "shard": shard})
    assert report["summary"]["collectives"] == []
    rng = np.random.default_rng(2)
    feeds = {i.name: rng.normal(size=[d.dim_value for d in i.type.tensor_type.shape.dim]).astype(np.float32) for i in model.graph.input}
    assert len(prove(model, program, run_whole(model, feeds), rng)) == len(model.graph.node)


DATA = pathlib.Path(onnx.__file__).parent / "backend" / "test" / "data"
SINGLE_OPS = [p for kind in ("node", "pytorch-converted", "pytorch-operator") for p in sorted((DATA / kind).iterdir())]
# Two runs of these differ, so there is nothing to compare.
RANDOM = ("bernoulli", "training_dropout", "random")
# The types whose rule some test model must exercise with a cut.
EXERCISED = """Add And ArgMax Attention AveragePool BatchNormalization Cast CastLike Clip Concat Conv ConvTranspose Cos CumSum
    DequantizeLinear Div Einsum Equal Erf Expand Flatten Gather GatherElements GatherND Gelu Gemm GlobalAveragePool GreaterOrEqual
    GroupNormalization Identity InstanceNormalization IsNaN LayerNormalization LessOrEqual LSTM MatMul Max MaxPool Mul Neg Not OneHot
    Pad Pow QuantizeLinear RMSNormalization Reciprocal ReduceMax ReduceMean ReduceProd ReduceSum Relu Reshape Resize RotaryEmbedding
    ScatterElements ScatterND Shape Sigmoid Sin Slice Softmax SoftmaxCrossEntropyLoss Split Sqrt Squeeze Sub Tanh Tile TopK
    Transpose Trilu Unsqueeze Where""".split()


def load_single_op(folder):
    """Returns a test model with its size and axis inputs as constants, and its other inputs; or None if it has no tensors."""
    model = onnx.load(folder / "model.onnx")
    graph = model.graph
    stored = {t.name for t in graph.initializer}
    inputs = [i for i in graph.input if i.name not in stored]
    if not all(i.type.HasField("tensor_type") for i in [*inputs, *graph.output]) or any(n.domain for n in graph.node):
        return None
    feeds = {}
    for k, info in enumerate(inputs):
        tensor = onnx.load_tensor(folder / "test_data_set_0" / f"input_{k}.pb")
        value = numpy_helper.to_array(tensor)
        holds_sizes = value.dtype.kind == "i" or graph.node[0].op_type in ("Resize", "Upsample", "Range", "OneHot")
        small = value.ndim <= 1 and value.size <= 8
        if holds_sizes and small and (k > 0 or graph.node[0].op_type in ("Range", "ConstantOfShape")):
            graph.initializer.append(numpy_helper.from_array(value, info.name))
            graph.input.remove(info)
        else:
            feeds[info.name] = value
    for output in graph.output:
        output.type.tensor_type.ClearField("shape")  # so that it has to be inferred
    if graph.node[0].op_type == "Resize" and feeds["X"].shape[:2] == (1, 1):
        add_images(graph, feeds)
    return model, feeds


def add_images(graph, feeds):
    """Turns a Resize of one image with one channel, which leaves nothing to cut, into one of six distinct planes."""
    feeds["X"] = feeds["X"] * np.arange(1, 7, dtype=np.float32).reshape(3, 2, 1, 1)
    for dim, size in zip(graph.input[0].type.tensor_type.shape.dim, (3, 2), strict=False):
        dim.dim_value = size
    for stored in graph.initializer:
        if stored.name == "sizes" and stored.dims[0] == 4:
            stored.CopyFrom(numpy_helper.from_array(np.array([3, 2, *numpy_helper.to_array(stored)[2:]]), "sizes"))


def test_single_ops(complete, tmp_path):
    exercised, failures, plans = set(), [], 0
    for folder in SINGLE_OPS:
        loaded = None if any(word in folder.name for word in RANDOM) else load_single_op(folder)
        if not loaded:
            continue
        model, feeds = loaded
        try:
            values = run_whole(model, feeds)
        except Exception:  # noqa: BLE001, S112 - the reference evaluator lacks some old and odd forms
            continue
        onnx.save(model, tmp_path / "m.onnx")
        rng = np.random.default_rng(zlib.crc32(folder.name.encode()))
        for attempt in range(1 if "expanded" in folder.name else 4):
            mesh = ["x=2", "x=3", "x=2,y=2", "x=2,y=3"][attempt]
            shard = {}
            for name, value in feeds.items():
                if not shard or rng.random() < 0.5:
                    shard[name] = random_sharding(value.shape, Mesh(mesh), rng, partial=value.dtype == np.float32)
            try:
                program, _ = complete(tmp_path / "m.onnx", {"mesh": mesh, "shard": shard}, report=False)
                exercised.update(prove(model, program, values, rng))
                plans += 1
            except Exception as error:  # noqa: BLE001 - all failures are listed below
                failures.append(f"{folder.name} on {mesh} with {shard}: {error}: {str(error.__cause__)[:200]}")
                break
    print(f"{plans} plans proved; {len(exercised)} op types ran cut")
    assert not failures, "\n".join(failures)
    assert sorted(set(EXERCISED) - exercised) == []
