# All that a search needs to know of a training job.
cluster: H100
dims: {seq: 4096}
global_batch: 512
optimizer: adamw
