"""Models with routed experts train as they do unsharded, and their tokens travel as the plan says."""

import copy
from unittest import mock

import models
import pytest
import torch
import training
import transformers

import distattr

EXPERTS, CHOSEN = 4, 2
SIZES = {
    "vocab_size": models.VOCABULARY, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": models.LENGTH, "use_cache": False, "initializer_range": 0.2,
    "num_experts_per_tok": CHOSEN,
}  # fmt: skip


def qwen(way):
    config = transformers.Qwen3MoeConfig(**SIZES, num_experts=EXPERTS, moe_intermediate_size=8, head_dim=4, experts_implementation=way)
    return transformers.Qwen3MoeForCausalLM(config)


def dense(way):
    config = transformers.Llama4TextConfig(**SIZES, num_local_experts=EXPERTS, intermediate_size_mlp=8, head_dim=4, pad_token_id=0)
    return transformers.Llama4ForCausalLM(config)


def in_turn(router, inputs, outputs):
    """Gives every expert as many of each sequence's tokens."""
    *others, chosen = outputs
    return *others, (chosen * 0 + torch.arange(chosen.numel()).view(chosen.shape)) % EXPERTS


def first_two(router, inputs, outputs):
    *others, chosen = outputs
    return *others, chosen * 0 + torch.arange(CHOSEN)


def train(way, plan, routing=None):
    torch.manual_seed(0)
    model = models.Loss((dense if way == "dense" else qwen)(way)).double()
    for name, module in model.named_modules():
        if routing and name.endswith("mlp.gate"):
            module.register_forward_hook(routing)
    parallel = distattr.parallelize(model, models.tokens(0), plan)
    reference = copy.deepcopy(model)
    if way != "dense":
        reference.lm.set_experts_implementation("eager")  # a loop over the experts
    received = training.train_both(parallel, reference, models.tokens, steps=3)
    program = training.program_of(parallel)
    # The ranks agree on each call in three words, and on a seed in a fourth if some op is not PyTorch's own.
    agreement = training.ring(16 if way == "grouped_mm" else 12, 4)
    return sum(received) - agreement, int(program["recvBytes"]), sum("exchange" in i for i in program["instructions"])


def plans(way):
    up, down = ("[{}, _, tp(blocks=2)]", "[{}, tp, _]") if way == "dense" else ("[{}, tp(blocks=2), _]", "[{}, _, tp]")
    tokens, weights = "{input_ids,labels}", "*experts.{gate_up,down}_proj"
    return {
        "data": {"mesh": "dp=4", "shard": {tokens: "[dp, _]"}},
        "experts": {"mesh": "ep=4", "shard": {tokens: "[ep, _]", weights: "[ep, _, _]"}},
        "experts and tensor": {
            "mesh": "ep=2,tp=2",
            "process_ids": [0, 3, 2, 1],
            "shard": {tokens: "[ep, _]", "*gate_up_proj": up.format("ep"), "*experts.down_proj": down.format("ep")},
        },
        "experts and fsdp": {"mesh": "dp=2,ep=2", "fsdp": ["dp"], "shard": {tokens: "[dp*ep, _]", weights: "[ep, dp, _]"}},
        "experts, recomputed in stages": {
            "mesh": "pp=2,ep=2",
            "pipeline": {"axis": "pp", "microbatches": 2, "split_before": ["*layers.1.*"]},
            "recompute": ["*layers.{0,1}"],
            "shard": {tokens: "[ep, _]", weights: "[ep, _, _]"},
        },
        "whole tokens, and a weight that is resharded": {"mesh": "ep=2,tp=2", "shard": {"*gate_up_proj": "[ep(sizes=3+1), tp, _]"}},
    }


@pytest.mark.parametrize("kind", plans("dense"))
@pytest.mark.parametrize("way", ["grouped_mm", "batched_mm", "dense"])
def test_three_steps(ranks, way, kind):
    for received, planned, exchanges in ranks(train, way, plans(way)[kind]):
        assert bool(exchanges) == (way != "dense" and kind != "data")
        assert exchanges or "stages" in kind or received == planned


@pytest.mark.parametrize("kind", ["experts", "experts and tensor"])
@pytest.mark.parametrize("way", ["grouped_mm", "batched_mm"])
def test_even_routing_receives_the_planned_bytes(ranks, way, kind):
    for received, planned, _ in ranks(train, way, plans(way)[kind], in_turn):
        assert received == planned


@pytest.mark.parametrize("way", ["grouped_mm", "batched_mm"])
def test_some_ranks_get_no_tokens(ranks, way):
    received = [own for own, _, _ in ranks(train, way, plans(way)["experts"], first_two)]
    assert min(received[:2]) > max(received[2:])


def one_step_in_bfloat16(routing):
    """PyTorch's own grouped product runs only in bfloat16. This model's experts have biases, and its attention has sinks."""
    torch.manual_seed(0)
    sizes = {**SIZES, "num_local_experts": EXPERTS, "head_dim": 4, "layer_types": ["sliding_attention", "full_attention"]}
    config = transformers.GptOssConfig(**sizes, sliding_window=4, experts_implementation="grouped_mm")
    model = models.Loss(transformers.GptOssForCausalLM(config)).bfloat16()
    for layer in model.lm.model.layers:
        torch.nn.init.normal_(layer.mlp.experts.down_proj_bias)
        layer.mlp.router.register_forward_hook(routing)
    # On a CPU transformers would ask for a tensor's address, which an export does not have.
    with mock.patch("transformers.integrations.moe._can_use_grouped_mm", return_value=True):
        parallel = distattr.parallelize(model, models.tokens(0), plans("grouped_mm")["experts"])
    assert any("_grouped_mm" in str(instruction) for instruction in training.program_of(parallel)["instructions"])
    torch.testing.assert_close(*(training.one_step(module, models.tokens(0)) for module in (parallel, model)), rtol=0.01, atol=0)
    training.assert_same_weights(parallel, model, rtol=0.02, atol=0.01)


@pytest.mark.parametrize("routing", [in_turn, first_two])
def test_the_grouped_product_itself(ranks, routing):
    ranks(one_step_in_bfloat16, routing)
