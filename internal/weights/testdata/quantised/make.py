"""Writes model.safetensors: a small weight in each quantised layout, and beside it NAME.want, its values in bfloat16.

The values come from transformers (fp8_block, mxfp4) and compressed-tensors (ct_*). The other layouts are packed here,
and their values are worked out by PyTorch from the unpacked numbers. Last run with PyTorch 2.10, transformers 5.17 and
compressed-tensors 0.14.
"""

import os
from pathlib import Path

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import torch
from compressed_tensors.compressors.quantized_compressors.fp4_quantized import NVFP4PackedCompressor
from compressed_tensors.compressors.quantized_compressors.pack_quantized import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import dequantize
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import FP4_VALUES, convert_moe_packed_tensors

N, K, GROUP = 32, 64, 32
torch.manual_seed(0)
tensors: dict[str, torch.Tensor] = {}


def add(name: str, want: torch.Tensor, **members: torch.Tensor) -> None:
    tensors[f"{name}.want"] = want.to(torch.bfloat16).contiguous()
    for suffix, tensor in members.items():
        tensors[f"{name}.{suffix}"] = tensor.contiguous().clone()


def fp8(*shape: int) -> torch.Tensor:
    return (torch.randn(*shape) * 150).clamp(-448, 448).to(torch.float8_e4m3fn)


def scales(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return (torch.rand(shape) * 1e-3 + 1e-4).to(dtype)


def octets(*shape: int, low: int = 0, high: int = 256) -> torch.Tensor:
    return torch.randint(low, high, shape, dtype=torch.uint8)


def words(numbers: torch.Tensor, bits: int) -> torch.Tensor:
    """Packs each row into int32s, from the lowest bit up."""
    rows = [sum(n << (bits * i) for i, n in enumerate(row)).to_bytes(len(row) * bits // 8, "little") for row in numbers.tolist()]
    return torch.stack([torch.frombuffer(bytearray(row), dtype=torch.int32) for row in rows])


def eight_bits() -> None:
    codes, scale = fp8(N, K), scales(2, 4)
    add("fp8_block", Fp8Dequantize(None)._dequantize_one(codes, scale, torch.bfloat16), weight=codes, weight_scale_inv=scale)
    codes, scale = fp8(2, 20, 40), scales(2, 2, 3)
    spread = scale.repeat_interleave(16, 1).repeat_interleave(16, 2)[:, :20, :40]
    add("fp8_ragged_experts", codes.float() * spread, weight=codes, weight_scale_inv=scale)
    codes, scale = fp8(N, K), scales()
    add("fp8_scalar", codes.float() * scale, weight=codes, weight_scale=scale, input_scale=scales())
    codes, scale = fp8(N, K), scales(N, 1, dtype=torch.bfloat16)
    add("ct_channel", dequantize(codes, scale), weight=codes, weight_scale=scale)
    codes, scale, zero = octets(N, K).view(torch.int8), scales(N, 2), octets(N, 2, high=9).view(torch.int8)
    add("ct_int8", dequantize(codes, scale, zero), weight=codes, weight_scale=scale, weight_zero_point=zero)


def pack_quantized(name: str, bits: int, symmetric: bool, reordered: bool) -> None:
    args = QuantizationArgs(num_bits=bits, symmetric=symmetric, strategy="group", group_size=GROUP)
    scale = scales(N, 2) * 200 / 2**bits * 16
    zero = None if symmetric else torch.randint(-4, 4, (N, 2), dtype=torch.int8)
    groups = (torch.randperm(K) // GROUP).int() if reordered else None
    compressor = PackedQuantizationCompressor()
    members = compressor.compress_weight(torch.randn(N, K), scale, args, zero, groups) | {"weight_scale": scale}
    if reordered:
        members["weight_g_idx"] = groups
    add(name, compressor.decompress_weight(dict(members), args), **members)


def gptq(name: str, bits: int, reordered: bool) -> None:
    codes, zero = torch.randint(2**bits, (K, N)), torch.randint(1, 2**bits, (2, N))
    scale = scales(2, N, dtype=torch.float16)
    groups = (torch.randperm(K) if reordered else torch.arange(K)) // GROUP
    want = (codes - zero[groups]) * scale[groups].float()
    add(name, want.T, qweight=words(codes.T, bits).T, qzeros=words(zero - 1, bits), scales=scale, g_idx=groups.int())


def awq() -> None:
    codes, zero, scale = torch.randint(16, (K, N)), torch.randint(16, (2, N)), scales(2, N, dtype=torch.float16)
    order = torch.arange(N).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    want = (codes - zero.repeat_interleave(GROUP, 0)) * scale.float().repeat_interleave(GROUP, 0)
    add("awq", want.T, qweight=words(codes[:, order], 4), qzeros=words(zero[:, order], 4), scales=scale)


def four_bit_floats() -> None:
    blocks, exponents = octets(2, 16, 2, 16), octets(2, 16, 2, low=118, high=130)
    add("mxfp4", convert_moe_packed_tensors(blocks, exponents), weight_blocks=blocks, weight_scales=exponents)
    codes, scale = octets(N, K // 2), fp8(N, K // 16).float().abs().to(torch.float8_e4m3fn)
    members = {"weight_packed": codes, "weight_scale": scale, "weight_global_scale": torch.tensor([4096.0])}
    add("ct_nvfp4", NVFP4PackedCompressor().decompress_weight(dict(members)), **members)
    values = torch.tensor(FP4_VALUES)[torch.stack([codes & 15, codes >> 4], -1).flatten(1).long()]
    second = scales()
    want = values * (scale.float() * second).repeat_interleave(16, 1)
    add("modelopt_nvfp4", want, weight=codes, weight_scale=scale, weight_scale_2=second)
    exponents = octets(N, 2, low=118, high=130)
    add("packed_mxfp4", torch.ldexp(values, exponents.int().repeat_interleave(32, 1) - 127), weight_packed=codes, weight_scale=exponents)


eight_bits()
pack_quantized("ct_int4", 4, symmetric=True, reordered=False)
pack_quantized("ct_int4_reordered", 4, symmetric=False, reordered=True)
pack_quantized("ct_packed8", 8, symmetric=False, reordered=False)
gptq("gptq4", 4, reordered=False)
gptq("gptq3_reordered", 3, reordered=True)
awq()
four_bit_floats()
save_file(tensors, Path(__file__).with_name("model.safetensors"))
