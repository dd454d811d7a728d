"""Models train under plans as they do unsharded."""

import pytest
import training

DATA = {"{input_ids,labels}": "[dp, _]"}
TENSOR = {
    "llama": {"*.{q,k,v,gate,up}_proj.weight": "[tp, _]", "*.{o,down}_proj.weight": "[_, tp]", "*embed_tokens.weight": "[tp, _]"},
    "gpt2": {"*c_attn.weight": "[_, tp(blocks=3)]", "*c_fc.weight": "[_, tp]", "*c_proj.weight": "[tp, _]", "*wte.weight": "[tp, _]"},
    "bert": {
        "*.{query,key,value,intermediate.dense}.weight": "[tp, _]",
        "*.output.dense.weight": "[_, tp]",
        "*word_embeddings.weight": "[tp, _]",
    },
    "cnn": {"{stem.0,block.0,grouped}.weight": "[tp, _, _, _]", "block.3.weight": "[_, tp, _, _]", "head.weight": "[_, tp]"},
}
# The residual stream, or for images their rows.
SEQUENCE = {
    "llama": {"embedding": "[_, tp, _]"},
    "gpt2": {"embedding": "[_, tp, _]"},
    "bert": {"embedding": "[_, tp, _]"},
    "cnn": {"conv2d": "[_, _, tp, _]"},
}


def plans(name):
    data = {"{images,labels}": "P('dp')"} if name == "cnn" else DATA
    tensor, every_weight = TENSOR[name], {"*.{weight,bias}": "P('dp')"}
    both = {pattern: text.replace("_", "dp", 1) for pattern, text in tensor.items()}
    sequence = {activation: text.replace("_", "dp", 1) for activation, text in SEQUENCE[name].items()}
    # Batch norm sees each microbatch alone, so only one gives the whole batch's numbers.
    pipeline = {"axis": "pp", "microbatches": 1 if name == "cnn" else 4}
    return {
        "data": {"mesh": "dp=4", "shard": data},
        "tensor": {"mesh": "tp=4", "shard": tensor},
        "sequence": {"mesh": "tp=4", "shard": {**SEQUENCE[name], **tensor}},
        "pipeline": {"mesh": "pp=4", "pipeline": pipeline},
        "fsdp": {"mesh": "dp=4", "fsdp": ["dp"], "shard": {**data, **every_weight}},
        "data and tensor, with cut state": {
            "mesh": "dp=2,tp=2",
            "shard": {**data, **tensor},
            "optimizer": {"kind": "sgd", "shard": ["dp"]},
        },
        "fsdp and sequence": {"mesh": "dp=2,tp=2", "fsdp": ["dp"], "shard": {**data, **sequence, **both}},
        "pipeline and tensor": {"mesh": "pp=2,tp=2", "pipeline": pipeline, "shard": tensor},
        "fsdp and pipeline": {"mesh": "dp=2,pp=2", "pipeline": pipeline, "fsdp": ["dp"], "shard": {**data, **every_weight}},
    }


@pytest.mark.parametrize("kind", plans("llama"))
@pytest.mark.parametrize("name", TENSOR)
def test_five_steps(ranks, name, kind):
    for received, planned in ranks(training.check_plan, name, plans(name)[kind]):
        assert received == planned
