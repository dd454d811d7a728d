# Tensor parallelism for the small Llama in testdata.
mesh: tp=2
shard:
  "*.{q,k,v,gate,up}_proj.weight": [tp, _]
  "*.{o,down}_proj.weight": [_, tp]
  lm_head.weight: [tp, _]
