"""A tiny Llama trains in the memory of two agents, and changes its layout on the way."""

import functools
import shutil

import pytest
import torch
import torch.distributed as dist
from commands import distattrd
from safetensors.torch import load_file
from tensors import shard_of
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import distattr

CONFIG = LlamaConfig(
    num_hidden_layers=2,
    hidden_size=64,
    intermediate_size=96,
    num_attention_heads=8,
    num_key_value_heads=4,
    vocab_size=64,
    use_cache=False,
)
TENSOR_PARALLEL = {"*.{q,k,v,gate,up}_proj.weight": "[tp, _]", "*.{o,down}_proj.weight": "[_, tp]", "lm_head.weight": "[tp, _]"}
MOMENTS = "exp_avg", "exp_avg_sq"
BEFORE, AFTER = range(5), range(5, 10)
# Layouts add floats in different orders, so their losses agree only this far.
TOLERANCE = 1e-4


def plan(mesh, shard=TENSOR_PARALLEL):
    return {"mesh": mesh, "shard": shard, "optimizer": {"kind": "adamw"}, "tensors": {"step": "state float32[]"}}


def batch(step):
    """Returns sequences that count in threes, from other starts at each step."""
    starts = torch.randint(CONFIG.vocab_size, (8, 1), generator=torch.Generator().manual_seed(step))
    return (starts + 3 * torch.arange(16)) % CONFIG.vocab_size


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-6, foreach=False)


def train_plainly(model, steps):
    """Returns the losses of an unsharded model under a new optimiser."""
    optimizer, losses = adamw(model), []
    for step in steps:
        loss = model(batch(step), labels=batch(step)).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


class Trainer:
    """One rank of a job. It keeps nothing between steps that is not in the agent's memory."""

    def __init__(self, weights, mesh):
        self.weights, self.mesh = weights, mesh
        self.tensors = weights.dtensors(mesh)
        with torch.device("meta"):
            self.model = LlamaForCausalLM(CONFIG)
        self.model.model.rotary_emb = LlamaRotaryEmbedding(CONFIG)
        for name in self.model.state_dict():
            self.bind(self.model.get_submodule(name.removesuffix(".weight")), self.tensors[name])
        self.optimizer = adamw(self.model)
        for name, parameter in self.model.named_parameters():
            state = {moment: self.tensors[f"{name}.{moment}"] for moment in MOMENTS}
            self.optimizer.state[parameter] = state | {"step": weights["step"].clone()}
            assert all(t.to_local().data_ptr() in weights.addresses for t in (parameter, *state.values()))

    def activation(self, cut):
        """Returns the placements of a batch that dp cuts, and whose features tp cuts or does not."""
        along = {"dp": Shard(0), "tp": Shard(2) if cut else Replicate()}
        return [along[axis] for axis in self.mesh.mesh_dim_names]

    def bind(self, module, weight):
        """Gives a module its weight. Between modules, activations are plain local tensors."""
        module.weight = torch.nn.Parameter(weight)
        taken = self.activation(cut=weight.placements[-1] == Shard(1))
        given = self.activation(cut=weight.placements[-1] == Shard(0) and module is not self.model.lm_head)
        module.register_forward_pre_hook(lambda _, inputs: DTensor.from_local(inputs[0], self.mesh, taken))
        module.register_forward_hook(lambda _, inputs, output: output.redistribute(self.mesh, given).to_local())

    def step(self, step):
        """Returns the loss over the whole batch."""
        whole = DTensor.from_local(batch(step), self.mesh, [Replicate()] * self.mesh.ndim)
        tokens = whole.redistribute(self.mesh, self.activation(cut=False)).to_local()
        loss = self.model(tokens, labels=tokens).loss
        self.optimizer.zero_grad()
        (loss * len(tokens) / len(whole)).backward()
        for parameter in self.model.parameters():
            parameter.grad = parameter.grad.redistribute(self.mesh, parameter.placements)
        with self.weights.updating():
            self.optimizer.step()
            self.weights["step"].add_(1)
        total = loss.detach().clone()
        dist.all_reduce(total)
        return total.item() / dist.get_world_size()

    def gathered(self):
        return {name: tensor.full_tensor().clone() for name, tensor in self.tensors.items()}


def work(folder, rank):
    row = init_device_mesh("cpu", (4,), mesh_dim_names=("tp",))
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    steady = Trainer(distattr.attach("steady", rank, timeout=60), row)
    unchanged = [steady.step(step) for step in (*BEFORE, *AFTER)]

    old = Trainer(distattr.attach("llama", rank, timeout=60), row)
    if rank == 0:
        shutil.rmtree(folder / "checkpoint")
    losses = [old.step(step) for step in BEFORE[:-1]]
    if rank == 0:
        distattr.Client().push("llama", plan=plan("dp=2,tp=2"))
        distattrd("status", "llama", "--wait", "--timeout", "60s")
    # This step comes after the new version is reported ready, and must be in it too.
    losses.append(old.step(BEFORE[-1]))
    left = old.gathered()
    dist.barrier()

    new = Trainer(distattr.attach("llama", rank, after=1, timeout=60), square)
    assert new.weights["lm_head.weight"].shape == (CONFIG.vocab_size // 2, CONFIG.hidden_size)
    torch.testing.assert_close(new.gathered(), left, rtol=0, atol=0)
    losses += [new.step(step) for step in AFTER]
    trained = new.gathered()
    if rank == 0:
        torch.save((losses, unchanged, trained), folder / "results.pt")


def check_losses(losses, unchanged):
    assert losses == pytest.approx(unchanged, abs=TOLERANCE)
    assert losses == pytest.approx(train_plainly(make_model(), (*BEFORE, *AFTER)), abs=TOLERANCE)
    assert losses[-1] < losses[AFTER[0]] - 0.2 < losses[0] - 0.4

    # The comparison above would notice weights that went back to the checkpoint, and moments that were dropped.
    restarted = train_plainly(make_model(), AFTER)
    assert all(abs(losses[step] - loss) > 100 * TOLERANCE for step, loss in zip(AFTER, restarted, strict=True))
    forgetful = make_model()
    train_plainly(forgetful, BEFORE)
    assert abs(losses[-1] - train_plainly(forgetful, AFTER)[-1]) > 100 * TOLERANCE


def check_merged(save, folder, trained):
    folder.mkdir()
    distattrd("merge", save, folder / "everything.safetensors")
    everything = load_file(folder / "everything.safetensors")
    kept = {name: tensor for name, tensor in trained.items() if not name.endswith(".grad")}
    torch.testing.assert_close(everything, kept, rtol=0, atol=0)

    distattrd("merge", save, folder / "model.safetensors", "--weights-only")
    CONFIG.save_pretrained(folder)
    model, info = LlamaForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    torch.testing.assert_close(model.state_dict(), {name: trained[name] for name in model.state_dict()}, rtol=0, atol=0)


def make_model():
    torch.manual_seed(0)
    return LlamaForCausalLM(CONFIG)


def test_training_goes_on_in_another_layout(client, start_agent, spawn, tmp_path):
    checkpoint, saves = tmp_path / "checkpoint", tmp_path / "saves"
    saves.mkdir()
    make_model().save_pretrained(checkpoint)
    for name in "steady", "llama", "resumed":
        client.push(name, checkpoint / "model.safetensors", plan("tp=4"))
    start_agent("steady", "0-3", "--weights", checkpoint)
    for ranks in "0-1", "2-3":
        start_agent("llama", ranks, "--weights", checkpoint, "--peer-listen", "127.0.0.1:0", "--save-dir", saves)
    distattrd("status", "llama", "--wait", "--timeout", "60s")

    spawn(4, functools.partial(work, tmp_path))
    losses, unchanged, trained = torch.load(tmp_path / "results.pt")
    assert not checkpoint.exists() and trained["step"] == len(losses)
    check_losses(losses, unchanged)

    distattrd("save", "llama", "trained")
    check_merged(saves / "trained", tmp_path / "merged", trained)

    # Three ranks cut every matrix unevenly, and most of them along the other dim.
    client.push("resumed", plan=plan("tp=3", {"*{proj,head,tokens}.weight": "[_, tp]"}))
    start_agent("resumed", "0-2", "--weights", saves / "trained")
    for rank in range(3):
        with distattr.attach("resumed", rank, timeout=60) as weights:
            assert weights["lm_head.weight"].shape[1] < CONFIG.hidden_size
            want = {name: shard_of(trained[name], view) for name, view in weights.view.tensors.items()}
            torch.testing.assert_close(dict(weights), want, rtol=0, atol=0)
