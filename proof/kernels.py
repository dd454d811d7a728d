"""The ops of distattr's own that graphs built from a config use, written plainly from docs/configs.md."""

import torch
from aten_model import grouped_product

LIBRARY = torch.library.Library("distattr", "DEF")
MASKING = "Tensor positions, Tensor? sinks=None, float scale=1., int window=0, float softcap=0."
STORED = "int[] unit, str[] axes, Tensor scale, str layout, int[] block, Tensor? zero=None, Tensor? groups=None, Tensor[]? others=None"
STORED += ", int bits=0, bool reordered=False"
FLOAT4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])


def op(arguments):
    def register(function):
        LIBRARY.define(f"{function.__name__}({arguments}) -> Tensor")
        LIBRARY.impl(function.__name__, function, "CompositeExplicitAutograd")
        return function

    return register


@op("Tensor input, Tensor cos, Tensor sin, bool interleaved=False")
def rotary(x, cos, sin, interleaved=False):
    pairs = cos.shape[-1]
    turned, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
    a, b = (turned[..., 0::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


@op(f"Tensor input, {MASKING}")
def masked_softmax(x, positions, sinks=None, scale=1.0, window=0, softcap=0.0):
    x = softcap * torch.tanh(x * scale / softcap) if softcap else x * scale
    age = positions[:, None] - torch.arange(x.shape[-1])
    x = x.masked_fill((age < 0) | (age >= (window or torch.inf)), -torch.inf)
    if sinks is None:
        return x.softmax(-1)
    return torch.cat([x, sinks[:, None, None].expand(*x.shape[:-1], 1)], -1).softmax(-1)[..., :-1]


@op(f"Tensor query, Tensor key, Tensor value, {MASKING}, bool is_causal=False, float dropout_p=0.")
def attention(query, key, value, positions, sinks=None, scale=1.0, window=0, softcap=0.0, is_causal=False, dropout_p=0.0):
    key, value = (t.to(query.dtype).repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    return torch.dropout(masked_softmax(query @ key.mT, positions, sinks, scale, window, softcap), dropout_p, True) @ value


def unpack(words, bits):
    """Each row's codes, from the lowest bits of its words up."""
    digits = (words[..., None].long() >> torch.arange(8 * words.element_size())) & 1
    return (digits.flatten(-2).unflatten(-1, (-1, bits)) << torch.arange(bits)).sum(-1)


def values(weight, scale, layout, block, zero=None, groups=None, others=None, bits=0, reordered=False):
    """One [outputs, inputs] matrix. It leaves out the scalars, and any offset that is the same for all codes."""
    block = list(block)
    if layout in ("gptq", "awq"):
        codes = unpack(weight.mT, bits) if layout == "gptq" else unpack(weight, bits).mT
        scale, zero, block[0] = scale.mT, unpack(zero, bits).mT, 1
    elif layout == "packed":
        codes, zero = unpack(weight, bits), zero if zero is None else unpack(zero.mT, bits).mT
    elif layout in ("float4", "mxfp4_blocks"):
        codes, block[0] = FLOAT4[unpack(weight.flatten(1), 4)], 1
    else:
        codes = weight
    scale = torch.atleast_2d(2.0 ** (scale.float() - 127) if scale.dtype == torch.uint8 else scale.float())
    rows, columns = (torch.arange(n) // (size or n) for n, size in zip(codes.shape, block, strict=True))
    if reordered:
        columns = groups.long()
    return (codes.float() - (0 if zero is None else zero[rows][:, columns])) * scale[rows][:, columns]


def stacked_values(weight, scale, layout, block, zero=None, groups=None, others=None, bits=0, reordered=False):
    def of(tensor, expert):
        return None if tensor is None else tensor[expert]

    experts = range(len(weight))
    return torch.stack([values(weight[e], scale[e], layout, block, of(zero, e), of(groups, e), None, bits, reordered) for e in experts])


@op(f"Tensor weight, {STORED}")
def dequantize(weight, _unit, _axes, *stored):
    return values(weight, *stored)


@op(f"Tensor input, Tensor weight, Tensor? bias, {STORED}")
def quantized_linear(x, weight, bias, _unit, _axes, *stored):
    return torch.nn.functional.linear(x, values(weight, *stored), bias)


@op(f"Tensor input, Tensor weight, Tensor offs, {STORED}")
def quantized_grouped_linear(x, weight, offs, _unit, _axes, *stored):
    return grouped_product(x, stacked_values(weight, *stored).mT, offs)
