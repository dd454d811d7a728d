"""Models train under plans as they do unsharded."""

from pathlib import Path

import models
import pytest
import torch.distributed as dist
import training

import distattr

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


def written_to_sockets(plan):
    """Returns the bytes that the kernel has seen this rank write in a step, and those that its program says it receives."""

    def written():
        dist.barrier()
        return int(Path("/proc/self/io").read_text().split()[3])

    model, batches = models.make("llama", hidden=256)
    parallel = distattr.parallelize(model, batches(0), plan)
    parallel(*batches(0)).backward()
    before = written()
    parallel(*batches(0)).backward()
    return written() - before, int(training.program_of(parallel)["recvBytes"])


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="the kernel does not count a process's writes")
@pytest.mark.parametrize("kind", ["data", "fsdp and sequence"])
def test_the_bytes_on_the_wire(ranks, kind):
    written, planned = map(sum, zip(*ranks(written_to_sockets, plans("llama")[kind]), strict=True))
    assert planned <= written <= 1.01 * planned  # gloo adds its headers
