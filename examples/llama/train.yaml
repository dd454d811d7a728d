# Training a Llama on eight nodes of H100s: FSDP over tensor and sequence parallelism.
mesh: dp=32,tp=2
cluster: {gpu: H100, gpus_per_node: 8, network: 400Gbit/s}
dims: {seq: 8192}
global_batch: 512
optimizer: adamw
fsdp: [dp]
shard:
  "{input_ids,labels}": [dp, _]
  "model.layers.*:input": [dp, tp, _]
  "*.{q,k,v,gate,up}_proj.weight": [tp/dp, _]
  "*.{o,down}_proj.weight": [dp, tp]
  "*{lm_head,embed_tokens}.weight": [tp/dp, _]
