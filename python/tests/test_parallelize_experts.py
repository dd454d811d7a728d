"""Models with routed experts train as they do unsharded, and their tokens travel as the plan says."""

import copy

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
    assert received[0] == received[1] > received[2] == received[3]
