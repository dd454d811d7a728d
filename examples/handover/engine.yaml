# An inference engine on processes 4 and 5. It has its own names, keeps q, k and
# v in one weight, and computes in bfloat16.
mesh: tp=2
process_ids: 4-5
tensors:
  vocab: "bfloat16[51,12]"
  layers.0.qkv: "bfloat16[24,12]"
  layers.0.out: "bfloat16[12,12]"
  layers.0.scale: "float32[12]"
  layers.1.qkv: "bfloat16[24,12]"
  layers.1.out: "bfloat16[12,12]"
  layers.1.scale: "float32[12]"
shard:
  vocab: [tp, _]
  "*.qkv": [12@tp + 6@tp + 6@tp, _]
  "*.out": [_, tp]
sources:
  vocab: {rename: embed.weight, cast: true}
  "layers.*.qkv": {concat: ["blocks.*.{q,k,v}_proj.weight"], cast: true}
  "layers.*.out": {rename: "blocks.*.o_proj.weight", cast: true}
  "layers.*.scale": "blocks.*.norm.weight"
