"""Proves plans of ONNX models: tiny-llama, and onnx's own test models under random shardings."""

import functools
import gzip
import json
import pathlib
import zlib

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx_model import OnnxModel
from onnxruntime_model import one_op
from plans import LLAMA_PLANS, random_plan
from safetensors.numpy import load_file

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


def fill(model, weights, rng):
    """Gives the initializers whose data is elsewhere their values."""
    for tensor in model.graph.initializer:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            value = weights.get(tensor.name, rng.normal(0, 0.1, tensor.dims).astype(dtype))
            tensor.CopyFrom(numpy_helper.from_array(value, tensor.name))


@functools.cache
def tiny_llama(path):
    rng = np.random.default_rng(1)
    model = onnx.load_from_string(gzip.decompress(path.read_bytes()))
    fill(model, load_file(path.parent / "tiny-llama.safetensors"), rng)
    return OnnxModel(model, {"input_ids": rng.integers(0, 256, (2, 16))}, path.read_bytes())


@pytest.mark.parametrize("plan", LLAMA_PLANS)
@pytest.mark.parametrize("file", ["tiny-llama.onnx.gz", "tiny-llama.opt.onnx.gz", "tiny-llama.opset23.onnx.gz"])
def test_tiny_llama(file, plan, testdata, prove):
    spec = LLAMA_PLANS[plan]
    run = prove(tiny_llama(testdata / file), spec)
    assert run.summary["opsWithoutRule"] == 0
    assert "shard" not in spec or run.cut_ops().count("MatMul") >= 15
    assert ("send" in run.features()) == ("pipeline" in spec)


def test_export_gives_the_shardings_that_are_proved(testdata, prove, distattrd, tmp_path):
    path, spec = testdata / "tiny-llama.onnx.gz", LLAMA_PLANS["data and tensor"]
    (tmp_path / "plan.json").write_text(json.dumps(spec))
    exported = distattrd("export", path, "--spec", tmp_path / "plan.json", "--format", "json")
    rank = prove(tiny_llama(path), spec).ranks[0]
    shardings = {var["name"]: var["distAttr"]["sharding"] for var in exported["vars"]}
    assert shardings == {name: rank.type_of(name)["sharding"] for name in shardings}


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
    Transpose Trilu Unsqueeze Where
    AffineGrid BitCast CenterCropPad ConvInteger DFT Det QLinearMatMul ReverseSequence RoiAlign TensorScatter
    TfIdfVectorizer""".split()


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


def single_op_models():
    for folder in SINGLE_OPS:
        loaded = None if any(word in folder.name for word in RANDOM) else load_single_op(folder)
        if not loaded:
            continue
        try:
            model = OnnxModel(*loaded)
        except Exception:  # noqa: BLE001, S112 - the reference evaluator lacks some old and odd forms
            continue
        yield folder.name, model, loaded[1]


def meshes_for(name, feeds, rng):
    """Expanded functions have many ops, and the evaluator is slow on large images."""
    if "expanded" in name or sum(value.size for value in feeds.values()) > 2000:
        return [rng.choice(["x=2", "x=3"])]
    return ["x=2", "x=3", rng.choice(["x=2,y=2", "x=2,y=2", "x=2,y=3", "x=4", "x=6"])]


def free_results(model, rank):
    """The shapes of the results that may have any sharding: they do not depend on data, and no body gives them."""
    if any(op["blocks"] for op in rank.ops_run):
        return {}
    return {name: np.shape(value) for name, value in model.results.items() if rank.shape_of(name)}


def test_single_ops(prove):
    exercised, features, failures = set(), set(), []
    for name, model, feeds in single_op_models():
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        floats = [name for name, value in feeds.items() if value.dtype == np.float32]
        results = {}
        for mesh in meshes_for(name, feeds, rng):
            shapes = {name: value.shape for k, (name, value) in enumerate(feeds.items()) if k == 0 or rng.random() < 0.5}
            shapes |= {name: shape for name, shape in results.items() if rng.random() < 0.3}
            try:
                run = prove(model, random_plan(mesh, shapes, rng, floats))
            except (AssertionError, RuntimeError) as error:
                failures.append(f"{name}: {error}")
                break
            results = free_results(model, run.ranks[0])
            exercised.update(run.cut_ops())
            features.update(run.features())
    assert not failures, "\n".join(failures)
    assert sorted(set(EXERCISED) - exercised) == []
    assert features >= {"all_gather", "all_to_all", "reduce_scatter", "permute", "avg", "max", "min", "product", "lookup", "empty shard"}


def test_every_standard_op_has_a_rule(service):
    """An op without operands may be refused, or told why its rule does not apply. Only an unknown type is told to add one."""

    def is_unknown(op_type, has_body):
        program = {"onnxOpset": onnx.defs.onnx_opset_version(), "ops": [{"type": op_type, "blocks": [{"name": "body"}] * has_body}]}
        try:
            stored = service(
                "ProgramService/PutProgram", name=f"op-{op_type.lower()}", program=program, planFile="mesh: x=2", complete=True
            )
        except RuntimeError as error:
            assert f'op 0 ("{op_type}")' in str(error)
            return False
        return any("add one under rules" in warning for warning in stored["warnings"])

    schemas = [schema for schema in onnx.defs.get_all_schemas_with_history() if schema.domain == ""]
    types = {schema.name: "body" in schema.attributes for schema in schemas} | {"Invented": False}
    # These two have rules only if they have their operands, and test_onnx_graphs.py proves them.
    del types["If"], types["Loop"]
    assert [op_type for op_type, has_body in types.items() if is_unknown(op_type, has_body)] == ["Invented"]


def test_deformed_convolution(prove):
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=shape).astype(np.float32) for shape in [(2, 2, 3, 3), (4, 2, 2, 2), (2, 8, 2, 2), (4,), (2, 4, 2, 2)]]
    model = OnnxModel(*one_op("DeformConv", inputs, ["y"], {}))
    run = prove(model, {"mesh": "x=2,y=2", "shard": {"in0": "[x, _, _, _]", "in1": "[y, _, _, _]"}})
    assert run.ranks[0].shape_of("y") == (1, 2, 2, 2) and "all_gather" not in run.features()
