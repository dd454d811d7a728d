"""Times a training step under parallelize beside DTensor's tensor parallelism and FSDP2, in one run on two gloo ranks.

Needs DISTATTRD naming the built command. The two take turns step by step, and must reach the same losses.
"""

import copy
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import distattr

RANKS, BATCH, VOCABULARY, WARM_UP, STEPS = 2, 4, 256, 10, 60
#: The hidden size and the tokens of a sequence.
SIZES = [(64, 12), (256, 128)]
TENSOR = {"mesh": "tp=2", "shard": {"*.{q,k,v,gate,up}_proj.weight": "[tp, _]", "*.{o,down}_proj.weight": "[_, tp]"}}
FSDP = {"mesh": "dp=2", "fsdp": ["dp"], "shard": {"{input_ids,labels,*.weight}": "P('dp')"}}

Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Llama(torch.nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        settings: dict[str, Any] = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False}
        config = transformers.LlamaConfig(vocab_size=VOCABULARY, hidden_size=hidden, intermediate_size=hidden * 11 // 4, **settings)
        self.lm = transformers.LlamaForCausalLM(config)

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.lm(input_ids).logits.flatten(0, 1), labels.flatten())


def with_dtensor(model: Llama) -> Loss:
    styles: dict[str, Any] = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    styles |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel()}
    styles |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    mesh = init_device_mesh("cpu", (RANKS,))
    for layer in model.lm.model.layers:
        parallelize_module(layer, mesh, styles)
    return model


def with_fsdp2(model: Llama) -> Loss:
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in *model.lm.model.layers, model:
        fully_shard(module, mesh=mesh)
    rank = dist.get_rank()
    return lambda input_ids, labels: model(input_ids.chunk(RANKS)[rank], labels.chunk(RANKS)[rank])


def timed_step(loss_of: Loss, optimizer: torch.optim.Optimizer, batch: torch.Tensor) -> tuple[float, float]:
    """Returns the slower rank's seconds, and the mean of the ranks' losses."""
    dist.barrier()
    start = time.perf_counter()
    loss = loss_of(*batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    own = torch.tensor([time.perf_counter() - start, loss.item()], dtype=torch.float64)
    both = torch.empty(RANKS * 2, dtype=torch.float64)
    dist.all_gather_into_tensor(both, own)
    return both[0::2].max().item(), both[1::2].mean().item()


def compare(hidden: int, tokens: int, plan: dict[str, Any], shard: Callable[[Llama], Loss]) -> tuple[float, float]:
    """Returns the median seconds of our step, and of the peer's."""
    torch.manual_seed(0)
    model, batch = Llama(hidden), torch.randint(VOCABULARY, (2, BATCH, tokens))
    ours, peer = distattr.parallelize(model, tuple(batch), plan), copy.deepcopy(model)
    sides: list[tuple[Loss, torch.optim.Optimizer]] = [
        (ours, torch.optim.SGD(ours.parameters(), lr=0.001)),
        (shard(peer), torch.optim.SGD(peer.parameters(), lr=0.001)),
    ]
    rounds = [[timed_step(loss_of, optimizer, batch) for loss_of, optimizer in sides] for _ in range(WARM_UP + STEPS)]
    (_, our_loss), (_, their_loss) = rounds[-1]
    assert abs(our_loss - their_loss) < 1e-3, (our_loss, their_loss)
    return statistics.median(r[0][0] for r in rounds[WARM_UP:]), statistics.median(r[1][0] for r in rounds[WARM_UP:])


def main(rank: int, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=RANKS, rank=rank)
    for name, plan, shard, target in ("DTensor", TENSOR, with_dtensor, 0.75), ("FSDP2", FSDP, with_fsdp2, 1.0):
        for hidden, tokens in SIZES:
            ours, theirs = compare(hidden, tokens, plan, shard)
            if rank == 0:
                times = f"{ours * 1e3:.1f} ms against {theirs * 1e3:.1f} ms for {name}"
                print(f"hidden {hidden}, {tokens} tokens: {times}, a ratio of {ours / theirs:.2f} (target: at most {target})", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(main, (os.path.join(folder, "store"),), RANKS)  # type: ignore[attr-defined, no-untyped-call]
