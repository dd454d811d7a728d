"""The plan files that the proofs use."""

from notation import Mesh, random_sharding

TENSOR = {"*.{q,k,v,gate,up}_proj.weight": "[tp, _]", "*.{o,down}_proj.weight": "[_, tp]", "lm_head.weight": "[tp, _]"}
LLAMA_PLANS = {
    "tensor": {"mesh": "tp=2", "shard": TENSOR},
    "vocabulary": {"mesh": "tp=2", "shard": {"*embed_tokens.weight": "[tp, _]", **TENSOR}},
    "shared heads": {"mesh": "tp=4", "shard": {"*.{k,v}_proj.weight": "[tp:2, _]", **TENSOR}},
    "through heads": {"mesh": "tp=8", "shard": TENSOR},
    "uneven": {"mesh": "tp=3", "shard": {"*.{q,k,v}_proj.weight": "[tp(unit=16 balanced), _]", **TENSOR}},
    "data": {"mesh": "dp=2", "shard": {"input_ids": "[dp, _]"}},
    "data and tensor": {"mesh": "dp=2,tp=2", "shard": {"input_ids": "[dp, _]", **TENSOR}},
    "fsdp": {"mesh": "dp=2", "fsdp": ["dp"], "shard": {"input_ids": "[dp, _]", "*{_proj,embed_tokens,lm_head}.weight": "[dp, _]"}},
    "sequence": {"mesh": "tp=2", "shard": {"embedding": "[_, tp, _]", **TENSOR}},
    "sequence and data": {
        "mesh": "dp=2,tp=2",
        "shard": {"input_ids": "[dp, _]", "embedding": "[dp, tp, _]", "*embed_tokens.weight": "[tp, _]", **TENSOR},
    },
    "context": {"mesh": "sp=4", "shard": {"input_ids": "[_, sp]"}},
    "pipeline": {"mesh": "pp=2", "pipeline": {"axis": "pp", "microbatches": 2}},
    "shuffled pipeline": {"mesh": "tp=2,pp=2", "process_ids": [7, 2, 4, 9], "pipeline": {"axis": "pp"}, "shard": TENSOR},
}


MESHES = ["x=2", "x=3", "x=2,y=2", "x=2,y=3", "x=4", "pp=2,x=2", "x=3,pp=2"]


def random_plan(mesh, shapes, rng, partial=()):
    """Shards each named tensor at random, at times with FSDP or shuffled process ids. An axis named pp is a pipeline's."""
    spec = {"mesh": mesh}
    stage = Mesh(mesh)
    if stage.sizes.pop("pp", None):
        spec["pipeline"] = {"axis": "pp"}
    spec["shard"] = {name: random_sharding(shape, stage, rng, name in partial) for name, shape in shapes.items()}
    if rng.random() < 0.2:
        spec["fsdp"] = ["x"]
    if rng.random() < 0.5:
        spec["process_ids"] = rng.permutation(len(stage.ranks) + 2)[2:].tolist()
    return spec


def some_variables(model, rng, given, computed):
    """The shapes of a random choice of a model's tensors. The chances are for its inputs and weights, and for the rest."""
    shapes = {name: array.shape for name, array in model.given.items() if rng.random() < given}
    arrays = {name: values[0] for name, values in model.history.items() if not isinstance(values[0], list)}
    return shapes | {name: array.shape for name, array in arrays.items() if rng.random() < computed}
