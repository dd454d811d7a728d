mesh: dp=2,tp=2
memory: 1GiB
shard:
  input_ids: [dp, _]
  "*.{q,k,v,gate,up}_proj.weight": [tp, _]
  "*.{o,down}_proj.weight": [_, tp]
  lm_head.weight: [tp, _]
