"""Where a parallel module's weights come from, and how they are saved."""

import copy

import models
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import training
from safetensors.torch import save_model
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import distattr

ODD_CUTS = {
    "mesh": "dp=2,tp=2",
    "fsdp": ["dp"],
    "optimizer": {"kind": "adam", "shard": ["dp"]},
    "shard": {
        "{input_ids,labels}": "[dp, _]",
        "*embed_tokens.weight": "[30@tp + 20@_, dp(blocks=2)]",
        "*.{gate,up}_proj.weight": "[tp(unit=64), _]",
        "*.o_proj.weight": "[_, tp]",
    },
}
STAGES = {"mesh": "pp=2,tp=2", "pipeline": {"axis": "pp", "microbatches": 2}, "shard": {"*.{gate,up}_proj.weight": "[tp, _]"}}


def on_meta(layers=1):
    with torch.device("meta"):
        return models.llama(layers).double()


def adam_step(module, optimizer, batch):
    module(*batch).backward()
    optimizer.step()
    optimizer.zero_grad()


def resume(folder, first, second):
    model, batches = models.make("llama", layers=1)
    blank = on_meta()
    parallel = distattr.parallelize(model, batches(0), first)
    reference, optimizer = (torch.optim.AdamW(module.parameters(), lr=0.01, eps=1e-3) for module in (model, parallel))
    adam_step(model, reference, batches(0))
    adam_step(parallel, optimizer, batches(0))
    torch.testing.assert_close(parallel.full_state_dict(), model.state_dict(), **training.TOLERANCE)
    dcp.save({"model": parallel.state_dict(), "optim": parallel.optimizer_state_dict(optimizer)}, checkpoint_id=folder / "both")
    dcp.async_save(parallel.state_dict(), checkpoint_id=folder / "model").result()
    if dist.get_rank() == 0:
        dcp_to_torch_save(folder / "model", folder / "whole.pt")
        torch.testing.assert_close(torch.load(folder / "whole.pt"), dict(model.state_dict()), **training.TOLERANCE)
    training.assert_same_weights(distattr.parallelize(blank, batches(0), second, weights=folder / "model"), model)

    resumed = distattr.parallelize(blank, batches(0), second)
    assert resumed(*batches(0)).isnan()
    optimizer = torch.optim.AdamW(resumed.parameters(), lr=1)
    state = {"model": resumed.state_dict(), "optim": resumed.optimizer_state_dict(optimizer)}
    dcp.load(state, checkpoint_id=folder / "both")
    resumed.load_state_dict(state["model"])
    resumed.load_optimizer_state_dict(optimizer, state["optim"])
    adam_step(model, reference, batches(1))
    adam_step(resumed, optimizer, batches(1))
    training.assert_same_weights(resumed, model)

    parallel.load_state_dict(model.state_dict())
    training.assert_same_weights(parallel, model)
    with pytest.raises(distattr.LayoutError, match="neither whole"):
        parallel.load_state_dict({"lm.lm_head.weight": model.lm.lm_head.weight[:25]}, strict=False)


@pytest.mark.parametrize(("first", "second"), [(ODD_CUTS, STAGES), (STAGES, ODD_CUTS)])
def test_training_resumes_under_another_plan(ranks, tmp_path, first, second):
    ranks(resume, tmp_path, first, second)


def from_safetensors(folder):
    model, batches = models.make("llama", layers=1)
    for source in folder, folder / "model.safetensors":
        parallel = distattr.parallelize(on_meta(), batches(0), ODD_CUTS, weights=source)
        training.train_both(parallel, copy.deepcopy(model), batches, steps=1)
    with pytest.raises(distattr.LayoutError, match=r"has no tensor 'lm\.model\.layers\.1\."):
        distattr.parallelize(on_meta(2), batches(0), STAGES, weights=folder)
    with pytest.raises(distattr.InvalidArgument, match="neither a safetensors file"):
        distattr.parallelize(on_meta(), batches(0), STAGES, weights=folder / "nothing")


def test_a_model_on_the_meta_device_reads_safetensors(ranks, tmp_path):
    save_model(models.make("llama", layers=1)[0], tmp_path / "model.safetensors")
    ranks(from_safetensors, tmp_path)


def from_an_agent(sockets):
    model, batches = models.make("llama", layers=1)
    with distattr.attach("running", dist.get_rank(), socket_dir=sockets) as weights:
        parallel = distattr.parallelize(on_meta(), batches(0), "running", weights=weights)
        with weights.updating():
            training.train_both(parallel, model, batches, steps=2)
        for name, parameter in parallel.named_parameters():
            assert parameter.data_ptr() == weights[name].data_ptr()
        with pytest.raises(distattr.LayoutError, match="the attachment has"):
            distattr.parallelize(on_meta(), batches(0), {"mesh": "tp=4"}, weights=weights)
    stored = distattr.parallelize(model, batches(0), distattr.Ref("running", 1))
    assert stored.ranges("lm.model.layers.0.mlp.down_proj.weight") == parallel.ranges("lm.model.layers.0.mlp.down_proj.weight")


def test_a_model_on_the_meta_device_trains_in_an_agents_memory(ranks, tmp_path, client, start_agent):
    model, batches = models.make("llama", layers=1)
    save_model(model, tmp_path / "model.safetensors")
    plan = {"mesh": "dp=2,tp=2", "shard": {"input_ids": "[dp, _]", "*.{gate,up}_proj.weight": "[tp, _]", "*.down_proj.weight": "[_, tp]"}}
    client.push("running", torch.export.export(model, batches(0)), plan)
    start_agent("running", "0-3", "--weights", tmp_path / "model.safetensors").until(1, "ready")
    ranks(from_an_agent, tmp_path / "sockets")
