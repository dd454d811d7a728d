"""Graphs built from configs, against transformers: their numbers on every rank, and their shapes at random sizes."""

import fnmatch
import json
import math
import os
import random
import types

import kernels
import pytest
import torch
import whole
from config_model import CONFIGS, ConfigModel, build, config_of, windows
from simulator import attribute
from steps import sizes

ALL = os.environ.get("DISTATTR_CONFIGS") == "all"
DIMS = {"batch": 4, "seq": 8}
# Each model takes the patterns that match something in it.
TENSOR = {
    **{f"*.{name}_proj.weight": "[tp, _]" for name in ("q", "k", "v", "gate", "up", "q_b", "kv_b")},
    **{f"*.{name}.weight": "[tp, _]" for name in ("query_key_value", "dense_h_to_4h", "c_proj", "embed_tokens", "embed_in", "wte")},
    **{f"*.{name}.weight": "[_, tp]" for name in ("o_proj", "down_proj", "dense", "dense_4h_to_h", "c_fc")},
    "*.c_attn.weight": "[_, tp(blocks=3)]",
    "*.qkv_proj.weight": "[32@tp + 16@tp + 16@tp, _]",
    "*.gate_up_proj.weight": "[tp(blocks=2), _]",
    "lm_head.weight": "[tp, _]",
}
EXPERTS = {"*.experts.gate_up_proj": "[dp, _, _]", "*.experts.down_proj": "[dp, _, _]"}
INSIDE = {"*.experts.gate_up_proj": "[dp, tp(blocks=2), _]", "*.experts.down_proj": "[dp, _, tp]"}
INSIDE_OSS = {"*.experts.gate_up_proj": "[dp, _, tp]", "*.experts.down_proj": "[dp, tp, _]"}


def matching(model, patterns):
    names = [name for name, _ in model.module.named_parameters()]
    return {pattern: sharding for pattern, sharding in patterns.items() if fnmatch.filter(names, pattern)}


def tensor_parallel(model):
    inside = INSIDE_OSS if model.module.config.model_type == "gpt_oss" else INSIDE
    return {"mesh": "dp=2,tp=2", "shard": {"input_ids": "[dp, _]", **matching(model, TENSOR | inside)}}


@pytest.fixture
def prove_config(lower):
    def run(model, spec, task, **choices):
        model.prepare(task)
        spec = {**spec, "dims": DIMS, "model": {"task": task, **choices}}
        summary, programs = lower(model, spec)
        assert not summary["opsWithoutRule"]
        model.results = {programs[0]["outputs"][0]["name"]: model.answer}
        whole.prove(model, spec["mesh"], programs)
        return {total["kind"] for total in summary["collectives"]}

    return run


@pytest.mark.parametrize("name", CONFIGS)
def test_every_rank_computes_what_transformers_does(prove_config, tmp_path, name):
    model = ConfigModel(config_of(name), tmp_path)
    context = {"mesh": "dp=2", "shard": {"input_ids": "[_, dp(blocks=2)]", **matching(model, EXPERTS)}}
    plans = [tensor_parallel(model), context, {"mesh": "pp=2", "pipeline": {"axis": "pp"}}]
    cases = [(0, "forward", "unfused"), (0, "decode", "fused"), (1, "train", "fused")]
    if ALL:
        cases = [(k, task, way) for k in range(3) for task in ("forward", "train", "decode") for way in ("fused", "unfused")]
    for k, task, way in cases:
        if (k, task) != (1, "decode"):
            prove_config(model, plans[k], task, attention=way, loss="fused" if way == "unfused" else "float32")


def compressed(layout, **weights):
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "ignore": ["lm_head"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }


WIDE = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 64, "head_dim": 32}
WIDE_LATENT = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 64,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 8,
}
SCHEMES = {
    "fp8 blocks": ("qwen3_moe", {"quant_method": "fp8", "weight_block_size": [16, 8]}),
    "fp8 blocks that end early": ("deepseek_v3", {"quant_method": "fp8", "weight_block_size": [8, 8]}),
    "fp8 by channel": ("llama", {"quant_method": "fbgemm_fp8"}),
    "fp8 by tensor": ("mixtral", {"quant_algo": "FP8"}),
    "nvfp4": ("qwen3_moe", {"quant_algo": "NVFP4"}),
    "mxfp4": ("gpt_oss", {"quant_method": "mxfp4"}),
    "awq": ("mixtral", {"quant_method": "awq", "group_size": 16}),
    "gptq": ("llama", {"quant_method": "gptq", "bits": 4, "group_size": 16}),
    "gptq reordered": ("llama", {"quant_method": "gptq", "bits": 3, "group_size": 16, "desc_act": True}),
    "packed": ("qwen2", compressed("pack-quantized", num_bits=4, strategy="group", group_size=16, symmetric=False)),
}


def random_stored(name, kind):
    shape, dtype = sizes(kind["wholeShape"]), getattr(torch, kind["dtype"])
    if dtype.is_floating_point:
        return (torch.rand(shape) / 16 + 1 / 64 if "scale" in name else 4 * torch.randn(shape)).to(dtype)
    if "scale" in name:
        return torch.randint(121, 125, shape, dtype=dtype)
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, dtype=dtype)


def quantise(model, program):
    """Makes up the stored tensors that a graph reads, and gives transformers' model their values."""
    kinds = {value["name"]: program["types"][value["type"]] for value in program["values"]}
    for local in (instruction["op"]["op"] for instruction in program["instructions"] if "op" in instruction):
        if "layout" not in local["attrs"]:
            continue
        names = {slot["name"]: slot["vars"] for slot in local["inputs"] if slot["name"] not in ("input", "bias", "offs")}
        model.stored |= {name: random_stored(name, kinds[name]) for slot in names.values() for name in slot}
        attrs = {key: attribute(local["attrs"][key]) for key in ("layout", "block", "bits", "reordered") if key in local["attrs"]}
        for name in names.get("groups", []):
            order = torch.randperm if "reordered" in attrs else torch.arange
            model.stored[name] = (order(len(model.stored[name])) // attrs["block"][1]).int()
        stacked = "grouped" in local["type"]
        values = (kernels.stacked_values if stacked else kernels.values)(**{k: model.stored[v[0]] for k, v in names.items()}, **attrs)
        weight = names["weight"][0].replace("qweight", "weight").removesuffix("_packed").removesuffix("_blocks").removesuffix("_weight")
        model.module.get_parameter(weight).data = values.mT if attrs["layout"] == "mxfp4_blocks" else values


@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantised_weights_are_cut_with_their_scales(prove_config, lower, tmp_path, scheme):
    name, settings = SCHEMES[scheme]
    model = ConfigModel(config_of(name, **WIDE_LATENT if name == "deepseek_v3" else WIDE, quantization_config=settings), tmp_path)
    model.tolerance = 2e-3
    quantise(model, lower(model, {"mesh": "x=1", "dims": DIMS})[1][0])
    plan = tensor_parallel(model) | {"strict": True}
    assert "all_gather" not in prove_config(model, plan, "decode")


def random_config(rng, name):
    config, kv_heads = config_of(name), rng.choice([1, 2, 3, 8])
    heads, width, layers = kv_heads * rng.choice([1, 2, 5]), 8 * rng.randint(1, 12), rng.randint(1, 7)
    groups = rng.choice([1, 2, 4])
    experts = groups * rng.randint(2, 9)
    changes = {
        **dict.fromkeys(("hidden_size", "n_embd"), heads * width),
        **dict.fromkeys(("num_attention_heads", "n_head"), heads),
        **dict.fromkeys(("num_hidden_layers", "n_layer"), layers),
        **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), experts),
        **{key: rng.randint(50, 3000) for key in ("vocab_size", "intermediate_size", "moe_intermediate_size", "n_positions")},
        **{key: 2 * rng.randint(1, 64) for key in ("head_dim", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")},
        **{key: rng.randint(0, layers) for key in ("first_k_dense_replace", "max_window_layers")},
        **{key: rng.randint(1, 3) for key in ("sliding_window_pattern", "n_shared_experts")},
        **{key: rng.random() < 0.5 for key in ("attention_bias", "mlp_bias", "use_sliding_window")},
        "num_key_value_heads": heads if name.startswith("deepseek") else kv_heads,
        "sliding_window": rng.randint(1, 100),
        "layer_types": [rng.choice(["full_attention", "sliding_attention"]) for _ in range(layers)],
        "q_lora_rank": rng.choice([None, rng.randint(1, 200)]),
        "mlp_only_layers": rng.sample(range(layers), layers // 2),
        "num_experts_per_tok": rng.randint(1, 2),
        "n_group": groups,
        "topk_group": rng.randint(1, groups),
    }
    config |= {key: value for key, value in changes.items() if key in config} | {"tie_word_embeddings": rng.random() < 0.5}
    if name == "qwen3_moe":
        config["decoder_sparse_step"] = rng.randint(1, 3)
    # An absent key takes transformers' default.
    optional = ["vocab_size", "intermediate_size", "moe_intermediate_size", "sliding_window", "tie_word_embeddings", "attention_bias"]
    optional += ["q_lora_rank", "kv_lora_rank", "v_head_dim", "qk_nope_head_dim", "n_shared_experts", "sliding_window_pattern"]
    return {key: value for key, value in config.items() if key != "rope_scaling" and (key not in optional or rng.random() < 0.7)}


def forward_flops(module, tokens):
    """Without attention, and with all of its square."""
    config, products = module.config, module.lm_head.weight.numel()
    for name, weight in module.named_parameters():
        if any(part.isdigit() for part in name.split(".")) and weight.ndim > 1 and "bias" not in name:
            products += math.prod(weight.shape[-2:]) * (config.num_experts_per_tok if weight.ndim == 3 else 1)
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    widths = config.qk_head_dim + config.v_head_dim if config.model_type == "deepseek_v3" else 2 * width
    return 2 * tokens * products, 2 * tokens * (products + tokens * config.num_attention_heads * widths * config.num_hidden_layers)


def check_against_transformers(lower, config, folder):
    with torch.device("meta"):
        module = build(config, folder)
    summary, (program,) = lower(types.SimpleNamespace(file=json.dumps(config).encode()), {"mesh": "x=1", "dims": {"batch": 1, "seq": 50}})
    kinds = {value["name"]: program["types"][value["type"]] for value in program["values"]}
    saved = [tensor for tensor in program["tensors"] if tensor["role"] != "constant"]
    got = {name: sizes(kinds[tensor["value"]]["wholeShape"]) for tensor in saved for name in (tensor["name"], *tensor["aliases"])}
    assert got == {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}, config
    assert {tensor["name"] for tensor in saved if tensor["role"] == "parameter"} == dict(module.named_parameters()).keys(), config
    ops = [instruction["op"]["op"] for instruction in program["instructions"] if "op" in instruction]
    scopes = {op["scope"].removesuffix(".core") for op in ops}
    assert scopes <= dict(module.named_modules()).keys(), config
    got_windows = [attribute(op["attrs"].get("window", {"int": 0})) for op in ops if op["scope"].endswith(".core")]
    assert got_windows == windows(module.config), config
    least, most = forward_flops(module, 50)
    assert least < float(summary["flops"]) <= most * (1 + 1e-9), config
    assert any(0 < window < 50 for window in got_windows) or float(summary["flops"]) == pytest.approx(most), config


@pytest.mark.parametrize("name", CONFIGS)
def test_random_sizes_give_the_parameters_of_transformers(lower, tmp_path, name):
    for seed in range(60 if ALL else 2):
        check_against_transformers(lower, random_config(random.Random(f"{name} {seed}"), name), tmp_path)


@pytest.mark.parametrize("model_type", sorted({name.split()[0] for name in CONFIGS} | {"gemma3"}))
def test_absent_keys_take_the_defaults_of_transformers(lower, tmp_path, model_type):
    layers = {} if ALL or model_type == "gemma3" else {"n_layer" if model_type == "gpt2" else "num_hidden_layers": 4}
    check_against_transformers(lower, {"model_type": model_type, **layers}, tmp_path)
