"""Proves the rules of onnxruntime's fused and quantised ops, and of some standard ones, against its CPU kernels."""

import zlib

import numpy as np
import pytest
from onnxruntime_model import DOMAIN, RuntimeOp
from plans import random_plan
from whole import is_cut

RNG = np.random.default_rng(0)
B, S, N, W = 4, 6, 4, 16  # batch, sequence, heads, a head's width
D = N * W


def f(*shape):
    return RNG.normal(0, 0.3, shape).astype(np.float32)


def ints(low, high, *shape, dtype=np.int32):
    return np.asarray(RNG.integers(low, high, shape), dtype)


def u8(*shape):
    return ints(0, 256, *shape, dtype=np.uint8)


def scale(*shape):
    return np.asarray(RNG.uniform(0.01, 0.03, shape), np.float32)


def zero(*shape):
    return ints(120, 136, *shape, dtype=np.uint8)


def q(*shape):
    """A quantised tensor, with its scale and zero point."""
    return [u8(*shape), scale(), zero()]


OUT = [np.array(0.2, np.float32), zero()]
CASES = []


def case(name, cuts, inputs, outputs="y", **attrs):
    """Each of cuts, such as "1:2" or "1:2:blocks=3", is an input's dim whose cut the op must take as it comes."""
    op_type = name[1:] if name[0] == "." else f"{DOMAIN}.{name}"
    CASES.append(pytest.param(op_type, cuts.split(), inputs, outputs, attrs, id=f"{name.lstrip('.')}-{len(CASES)}"))


PROJECTED = [f(B, S, 12), f(12, 3 * D), f(3 * D)]
case("Attention", "0:0 1:1:blocks=3", [*PROJECTED, ints(0, 2, B, S + 2) | 1, f(2, B, N, 2, W)], "y,kv", num_heads=N, unidirectional=1)
case("Attention", "0:0 1:1:blocks=3", [*PROJECTED, ints(1, S, B), None, f(B, N, S, S)], num_heads=N, qkv_hidden_sizes=[D, D, D])
case("Attention", "0:0", [*PROJECTED, np.concatenate([ints(3, S, B), ints(0, 3, B)])], num_heads=N)
case("Attention", "0:0", [f(B, S, 12), f(12, 40), f(40), ints(0, 2, B, S, S)], num_heads=N, qkv_hidden_sizes=[8, 8, 24])
case(
    "QAttention",
    "0:0 1:1:blocks=3",
    [u8(B, S, 12), u8(12, 3 * D), f(3 * D), scale() / 4, scale(3 * D) / 4, ints(1, S, B), zero(), zero(3 * D)],
    num_heads=N,
)
QKV = [f(B, S, D), f(B, 5, D), f(B, 5, D)]
case("MultiHeadAttention", "0:0 0:1 0:2", [*QKV, f(3 * D), ints(0, 2, B, 5), f(1, N, S, 5)], num_heads=N)
case("MultiHeadAttention", "0:0 0:1 0:2", [*QKV, None, ints(0, 2, B, S, 7), None, f(B, N, 2, W), f(B, N, 2, W)], "y,k,v", num_heads=N)
case("MultiHeadAttention", "0:0 0:2", [f(B, S, D), f(B, S, D), f(B, S, 8), None, ints(1, S, B)], num_heads=N, unidirectional=1)
case("MultiHeadAttention", "0:0 0:1 1:1", [f(B, S, D), f(B, N, 5, W), f(B, N, 5, W)], num_heads=N)
PROMPT = [None, None, np.full(B, S - 1, np.int32), np.array(S, np.int32)]
STEP = [f(B, 2, 7, W), f(B, 2, 7, W), ints(2, 7, B), np.array(7, np.int32)]
ANGLES = [f(9, W // 2), f(9, W // 2)]
GROUPED = {"outputs": "y,k,v", "num_heads": N, "kv_num_heads": 2}
case(
    "GroupQueryAttention",
    "0:0 0:2",
    [f(B, S, D), f(B, S, 2 * W), f(B, S, 2 * W), *PROMPT, None, None, None, f(B, N, S, S), f(N)],
    **GROUPED,
)
case(
    "GroupQueryAttention",
    "0:0 3:1",
    [f(B, 1, D), f(B, 1, 2 * W), f(B, 1, 2 * W), *STEP, *ANGLES, ints(0, 9, B, 1, dtype=np.int64)],
    do_rotary=1,
    **GROUPED,
)
case("GroupQueryAttention", "0:0", [f(B, 1, 8 * W), None, None, *STEP, *ANGLES], do_rotary=1, **GROUPED)
case("GroupQueryAttention", "0:0 0:2:blocks=3", [f(B, S, 3 * D), None, None, *PROMPT], "y,k,v", num_heads=N, kv_num_heads=N)
case("RotaryEmbedding", "0:0 0:1 0:2", [f(B, S, D), ints(0, 9, B, S, dtype=np.int64), *ANGLES])
case("RotaryEmbedding", "0:0 0:2", [f(B, S, D), np.array([2]), f(9, 2), f(9, 2)], num_heads=N, rotary_embedding_dim=4)
case("RotaryEmbedding", "0:0 0:1 0:2", [f(B, N, S, W), ints(0, 9, B, S, dtype=np.int64), *ANGLES], interleaved=1)

case("SkipLayerNormalization", "0:0 0:1", [f(B, S, W), f(B, S, W), f(W), f(W), f(W)], "y,,,sum")
case("SkipSimplifiedLayerNormalization", "0:0 0:1", [f(B, S, W), f(1, S, W), f(W)], "y,,,sum")
case(".SimplifiedLayerNormalization", "0:0 0:1 0:2", [f(B, S, W), f(W)])
TOKENS = [ints(0, 9, B, S), ints(0, 2, B, S)]
MASK = (np.arange(S) < ints(1, S, B, 1)).astype(np.int32)
case("EmbedLayerNormalization", "0:0", [*TOKENS, f(9, W), f(S, W), f(2, W), f(W), f(W), MASK, ints(0, S, B, S)], "y,lengths,sum")
case(
    "QEmbedLayerNormalization",
    "0:0",
    [*TOKENS, u8(9, W), u8(S, W), u8(2, W), u8(W), u8(W), MASK, *[scale()] * 5, *[zero()] * 5],
    "y,lengths",
)
for gelu in ("Gelu", "QuickGelu"):
    case(gelu, "0:0 0:1", [f(B, W)])
for gelu in ("BiasGelu", "FastGelu"):
    case(gelu, "0:0 0:1", [f(B, W), f(W)])
case("FusedMatMul", "0:0 0:1 0:2 1:0", [f(B, 8, S), f(10, 8)], transA=1, transB=1, alpha=0.5)
case("FusedMatMul", "0:0 0:1 0:2 1:2", [f(S, B, 8), f(8, B, 10)], transBatchA=1, transBatchB=1)
case("TransposeMatMul", "0:0 0:1 1:0", [f(S, 8), f(10, 8)], transB=1)
case("FusedGemm", "0:0 1:0", [f(S, 8), f(10, 8), f(10)], transB=1, activation="Relu")
case("FusedConv", "0:0 0:1", [f(B, 4, 5, 5), f(8, 2, 3, 3), f(8), f(B, 8, 3, 3)], group=2, activation="Relu")
case("NhwcMaxPool", "0:0 0:3", [u8(B, 5, 5, 6)], kernel_shape=[2, 2])
case(
    "MoE",
    "0:0 0:1 4:2",
    [f(B, S, 8), f(B * S, 3), f(3, 24, 8), f(3, 24), f(3, 8, 12), f(3, 8)],
    k=2,
    activation_type="swiglu",
    swiglu_fusion=1,
)
case("MoE", "0:0 4:2", [f(S, 8), f(S, 3), f(3, 12, 8), f(3, 12), f(3, 8, 12), f(3, 8)], k=2, activation_type="relu")
case(
    "QMoE",
    "0:0",
    [f(S, 16), f(S, 3), u8(3, 64, 16), scale(3, 64), None, u8(3, 16, 32), scale(3, 16)],
    k=2,
    activation_type="swiglu",
    swiglu_fusion=1,
    expert_weight_bits=8,
)

NBITS = {"K": 128, "N": 6, "block_size": 16}
case("MatMulNBits", "0:0 0:2 1:0", [f(B, 3, 128), u8(6, 8, 8), scale(6, 8), u8(6, 4), None, f(6)], bits=4, **NBITS)
case("MatMulNBits", "0:0 0:1 1:0", [f(B, 128), u8(6, 8, 8), scale(48), u8(24)], bits=4, **NBITS)
case("MatMulNBits", "0:0 0:1 1:0", [f(B, 128), u8(6, 8, 8), scale(48), f(48)], bits=4, **NBITS)
case("MatMulNBits", "0:0 0:1 1:0", [f(B, 128), u8(6, 8, 16), scale(6, 8)], bits=8, **NBITS)
case("MatMulNBits", "0:0 1:0", [f(B, 40), u8(6, 3, 8), scale(18), u8(12)], bits=4, K=40, N=6, block_size=16)
case("MatMulBnb4", "0:0", [f(B, 32), u8(96), scale(12)], K=32, N=6, block_size=16, quant_type=1)
case("GatherBlockQuantized", "0:0 1:0 1:1", [u8(10, 32), ints(0, 10, B, S), scale(10, 4), u8(10, 2)], block_size=16)
case("GatherBlockQuantized", "0:0 1:0", [u8(10, 32), ints(0, 10, B), scale(10, 2)], block_size=16, bits=8)

case(".QLinearMatMul", "0:0 3:1", [*q(S, 8), u8(8, 10), scale(10), zero(10), *OUT])
case(".ConvInteger", "0:0 0:1 1:0", [u8(B, 4, 5, 5), u8(6, 4, 3, 3), zero(), zero()], pads=[1, 1, 1, 1])
FILTER = [u8(8, 2, 3, 3), scale(8), np.full(8, 128, np.uint8), *OUT, ints(-999, 999, 8)]
case(".QLinearConv", "0:0 0:1", [*q(B, 4, 5, 5), *FILTER], group=2)
case("QLinearConv", "0:0 0:3", [*q(B, 5, 5, 4), *FILTER], group=2, channels_last=1)
case("QGemm", "0:0 3:0", [*q(S, 8), u8(10, 8), scale(10), zero(10), ints(-999, 999, 10), *OUT], transB=1)
case("QGemm", "0:0 3:1", [*q(S, 8), *q(8, 10)])
case("MatMulInteger16", "0:0 0:1 1:1", [ints(-99, 99, S, 8, dtype=np.int16), ints(-99, 99, 8, 10, dtype=np.int16)])
case("MatMulIntegerToFloat", "0:0 0:2 1:1", [u8(B, 3, 8), u8(8, 10), scale(), scale(10), zero(), zero(10), f(10)])
case("DynamicQuantizeMatMul", "1:1", [f(S, 8), u8(8, 10), scale(10), zero(10), f(10)])
case("QuantizeLinear", "0:0 0:1", [f(S, 8), scale(8), zero(8)], axis=1)
case("DequantizeLinear", "0:0 0:1", q(S, 8))
for binary in ("QLinearAdd", "QLinearMul"):
    case(binary, "0:0 0:1", [*q(S, 8), *q(8), *OUT])
for unary in ("QLinearLeakyRelu", "QLinearSigmoid"):
    case(unary, "0:0 0:1", [*q(S, 8), scale(), zero()])
case("QLinearWhere", "0:0 0:1", [ints(0, 2, S, 8, dtype=bool), *q(S, 8), *q(S, 8), *OUT])
case("QLinearSoftmax", "0:0 0:2", [*q(B, S, 8), scale(), zero()], axis=1, opset=13)
case("QLinearAveragePool", "0:0 0:3", [*q(B, 5, 5, 6), *OUT], kernel_shape=[2, 2], channels_last=1)
case("QLinearGlobalAveragePool", "0:0 0:1", [*q(B, 6, 5, 5), scale(), zero()])
case("QLinearConcat", "2:0", [*OUT, *q(S, 8), *q(S, 4)], axis=-1)

# Standard ops of which onnx's own test models are too small to cut.
case(".Col2Im", "0:0 0:1", [f(B, 8, 4), np.array([3, 3]), np.array([2, 2])])
case(".MaxRoiPool", "0:1 1:0", [f(2, 4, 6, 6), np.array([[0, 0, 0, 3, 3], [1, 1, 2, 5, 5]] * 2, np.float32)], pooled_shape=[2, 2])
case(".STFT", "0:0", [f(B, 32, 1), np.array(4), f(8)])
case(".Softmax", "0:0 0:1", [f(B, D)])
case(".LogSoftmax", "0:1 0:2", [f(2, D, 2)], axis=1)
case(".LayerNormalization", "0:0 0:1 0:2", [f(2, S, W), f(S, W), f(W)], "y,mean,inverse", axis=1)
case(".TopK", "0:0 0:1", [f(2, 4 * D).round(1), np.array([3])], "y,places")
case(".TopK", "0:0", [f(4 * D, 2).round(1), np.array([3])], "y,places", axis=0, largest=0)
for loss in (".SoftmaxCrossEntropyLoss", ".NegativeLogLikelihoodLoss"):
    case(loss, "0:0 0:1", [f(S, D), ints(0, D, S, dtype=np.int64)])
    case(loss, "0:0 0:1", [f(S, D), np.array([3, -100, 60, 40, 1, -100]), scale(D)], ignore_index=-100)


@pytest.mark.parametrize(("op_type", "cuts", "inputs", "outputs", "attrs"), CASES)
def test_op(op_type, cuts, inputs, outputs, attrs, prove):
    model = RuntimeOp(op_type, inputs, outputs, **attrs)
    for cut in cuts:
        k, dim, *how = cut.split(":")
        dims = ["_"] * inputs[int(k)].ndim
        dims[int(dim)] = f"x({how[0]})" if how else "x"
        run = prove(model, {"mesh": "x=2", "shard": {f"in{k}": f"[{', '.join(dims)}]"}})
        (local,) = run.ranks[0].ops_run
        assert run.summary["opsWithoutRule"] == 0
        assert local["op"]["inputs"][0]["vars"][int(k)] == f"in{k}" and is_cut(run.ranks[0], f"in{k}"), f"{cut} is given up"
    rng = np.random.default_rng(zlib.crc32(f"{op_type}{attrs}".encode()))
    floats = [name for name, value in model.feeds.items() if value.dtype == np.float32 and "Q" not in op_type]
    for mesh in ("x=3", "x=4", "x=2,y=2"):
        shapes = {name: value.shape for name, value in (model.feeds | model.results).items() if rng.random() < 0.5}
        prove(model, random_plan(mesh, shapes, rng, floats))
