"""One rank of a tensor-parallel Llama whose weights stay in the agent's memory.

run.sh starts a server, an agent and two of these.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import distattr

CONFIG = LlamaConfig(
    num_hidden_layers=2,
    hidden_size=64,
    intermediate_size=176,
    num_attention_heads=4,
    num_key_value_heads=2,
    vocab_size=256,
    rms_norm_eps=1e-5,
    rope_parameters={"rope_type": "default", "rope_theta": 500000.0},
    use_cache=False,
)
TOKENS = torch.arange(32).view(2, 16) * 7 % 256


def add_up(_module: torch.nn.Module, _inputs: object, output: torch.Tensor) -> None:
    dist.all_reduce(output)


def logits(weights: distattr.Attachment) -> torch.Tensor:
    """Runs the model on this rank's heads and columns."""
    mesh = init_device_mesh(torch.device(weights.device).type, (dist.get_world_size(),), mesh_dim_names=("tp",))
    with torch.device("meta"):
        model = LlamaForCausalLM(CONFIG)
    model.model.rotary_emb = LlamaRotaryEmbedding(CONFIG).to(weights.device)
    # The placements say where a product is left unfinished, so no names are needed.
    for name, weight in weights.dtensors(mesh, model.state_dict()).items():
        module = model.get_submodule(name.removesuffix(".weight"))
        module.register_parameter("weight", torch.nn.Parameter(weight.to_local(), requires_grad=False))
        if weight.placements == (Shard(1),):
            module.register_forward_hook(add_up)
    part = model(TOKENS.to(weights.device)).logits
    return DTensor.from_local(part, mesh, [Shard(2)]).redistribute(mesh, [Replicate()]).to_local()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the stored program")
    parser.add_argument("--check", metavar="FILE", help="compare with the unsharded model of this safetensors file")
    args = parser.parse_args()
    rank = int(os.environ["RANK"])
    with distattr.attach(args.name, rank) as weights, torch.no_grad():
        if weights.device != "cpu":
            torch.cuda.set_device(weights.device)
        dist.init_process_group("gloo" if weights.device == "cpu" else "nccl")
        result = logits(weights).cpu()
        assert all(tensor.data_ptr() in weights.addresses for tensor in weights.values() if tensor.numel())
        print(f"rank {rank}: version {weights.version}, {len(weights)} tensors in the agent's memory, next token {result[0, -1].argmax()}")
        if args.check:
            from safetensors.torch import load_file

            whole = LlamaForCausalLM(CONFIG)
            whole.load_state_dict(load_file(args.check))
            difference = (whole(TOKENS).logits - result).abs().max().item()
            print(f"rank {rank}: the logits differ from the unsharded model's by {difference:.1e}")
            assert difference <= 1e-5
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
