"""Trains a small network with its hidden layer cut over all ranks: torchrun --nproc-per-node 2 train.py"""

import os

import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported after init_process_group, it keeps the group alive, and the exit can abort.

import distattr

if torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(32, 256), torch.nn.GELU(), torch.nn.Linear(256, 10))
x, labels = torch.randn(64, 32), torch.randint(10, (64,))

plan = {"mesh": f"tp={dist.get_world_size()}", "shard": {"0.weight": "[tp, _]", "2.weight": "[_, tp]"}}
parallel = distattr.parallelize(model, (x,), plan)
optimizer = torch.optim.AdamW(parallel.parameters(), lr=0.01)
for step in range(10):
    scores = parallel(x)
    loss = torch.nn.functional.cross_entropy(scores, labels.to(scores.device))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.4f}")
dist.destroy_process_group()
