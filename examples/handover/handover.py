"""Four FSDP2 trainers hand their weights to a tensor-parallel engine on two other ranks.

With a server running (distattrd serve):

    torchrun --standalone --nproc-per-node 6 examples/handover/handover.py
"""

from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import distattr

TRAINERS = [0, 1, 2, 3]


def make_model() -> nn.Module:
    """Returns the trainer's weights, the same on every rank. 51 and 6 rows do not divide by four."""
    torch.manual_seed(0)
    model = nn.Module()
    model.embed = nn.Embedding(51, 12)
    model.blocks = nn.ModuleList()
    for _ in range(2):
        block = nn.Module()
        for name, rows in ("q", 12), ("k", 6), ("v", 6), ("o", 12):
            block.add_module(f"{name}_proj", nn.Linear(12, rows, bias=False))
        block.norm = nn.RMSNorm(12)
        nn.init.normal_(block.norm.weight)
        model.blocks.append(block)
    return model


def hand_over() -> dict[str, torch.Tensor]:
    """Returns the engine's shards on its ranks, and nothing on the trainers'."""
    mesh = DeviceMesh("cpu", TRAINERS, mesh_dim_names=("dp",))
    state = None
    if dist.get_rank() in TRAINERS:
        model = make_model()
        fully_shard(model, mesh=mesh)
        state = model.state_dict()
        distattr.publish("trainer", state, group=mesh.get_group())
    elif dist.get_rank() == len(TRAINERS):
        distattr.Client().push("engine", plan=Path(__file__).with_name("engine.yaml"))
    dist.barrier()
    # A training loop repeats just this call, with out= the engine's own tensors.
    return distattr.reshard(state, "trainer", "engine")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name, shard in hand_over().items():
        print(f"rank {dist.get_rank()} has {name}: {shard.dtype}{list(shard.shape)}")
    dist.destroy_process_group()
