import gzip
import io
import json
import shutil
import socket
import subprocess
import sys
import threading
import zipfile
from unittest import mock

import pytest

import distattr

PLAN = {"mesh": "tp=2", "tensors": {"w": "bfloat16[5,4]"}, "shard": {"w": "[tp, _]"}}


def test_versions(client):
    assert client.push("versions", plan=PLAN) == ("versions", 1)
    assert client.rank("versions", 1).tensors["w"].ranges == (((3, 5),), ((0, 4),))
    with pytest.raises(TimeoutError):
        client.wait("versions", 1, timeout=0)
    threading.Timer(0.1, client.update, ["versions", {"w": "[_, tp]"}], {"if_version": 1}).start()
    assert client.wait("versions", 1, timeout=30).latest == 2
    assert client.rank("versions", 1).tensors["w"].local_shape == (5, 2)
    client.activate("versions", 1)
    assert distattr.Head("versions", 2, 1, False) in client.programs()
    client.delete("versions")
    with pytest.raises(distattr.NotFound):
        client.rank("versions", 0)


def test_a_pushed_model_keeps_its_opset(client, root):
    client.push("opset", root / "testdata" / "tiny-llama.opset23.onnx.gz", {"mesh": "tp=2"})
    program = client.call("GetProgram", name="opset")["program"]
    client.call("PutProgram", name="opset-copy", program=program)
    copy = client.call("GetProgram", name="opset-copy")["program"]
    assert copy["onnxOpset"] == 23


def test_a_cluster_gives_a_predicted_time(client, root):
    keys = {"cluster": {"gpu": "H100", "gpus_per_node": 4}, "framework": {"name": "torchtitan"}, "global_batch": 8}
    client.push("timed", root / "testdata" / "tiny-llama.onnx.gz", {"mesh": "dp=2"} | keys)
    answer = client.call("GetPlan", name="timed")
    spec, summary = answer["spec"], answer["summary"]
    assert (spec["cluster"]["gpusPerNode"], spec["globalBatch"], summary["prediction"]["framework"]) == (4, "8", "torchtitan")
    assert summary["stepSeconds"] > 0 and summary["flops"] > 0
    client.push("timed", plan=spec)
    assert client.call("GetPlan", name="timed")["summary"] == summary


def test_a_folder_is_pushed_as_its_config_with_modelopts_file(client, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 1}), encoding="utf-8-sig")
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    plan = {"mesh": "tp=2", "dims": {"batch": 1, "seq": 8}, "model": "decode", "shard": {"*.k_proj.weight": "[tp, _]"}}
    client.push("config", tmp_path, plan)
    tensors = client.rank("config", 1).tensors
    assert tensors["model.layers.0.self_attn.k_proj.weight_scale"].local_shape == (2048, 256)
    with pytest.raises(distattr.InvalidArgument, match="built for decoding"):
        client.push("config", plan=plan | {"model": None})
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(IsADirectoryError, match="is a checkpoint"):
        client.push("config", tmp_path, plan)


def test_errors_carry_the_servers_details(client):
    client.push("errors", plan=PLAN)
    with pytest.raises(distattr.Conflict) as conflict:
        client.push("errors", plan=PLAN, if_version=0)
    assert conflict.value.latest == 1
    with pytest.raises(distattr.InvalidArgument, match='no axis "dp"'):
        client.update("errors", {"w": "[dp, _]"}, if_version=1)
    with pytest.raises(distattr.InvalidArgument, match="model_file: .* no known format"):
        client.push("errors", b"not a model", PLAN)
    with pytest.raises(distattr.Error) as refusal:
        client.push("errors", plan=PLAN | {"memory": "1B"})
    assert (refusal.value.code, refusal.value.details["Report"]["summary"]["fits"]) == ("failed_precondition", "no")


def test_fails_over(server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        dead = f"127.0.0.1:{closed.getsockname()[1]}"
        for _ in range(8):
            assert isinstance(distattr.Client(f"{dead},{server}", patience=0).programs(), list)
        with pytest.raises(distattr.Unavailable, match=dead):
            distattr.Client(dead, patience=0).programs()


def test_reads_an_answer_that_is_large_enough_to_come_gzipped(client):
    names = [f"{i}.{'w' * 200}" for i in range(8000)]
    ref = client.push("many", plan={"mesh": "x=1", "tensors": dict.fromkeys(names, "float32[2]")})
    with mock.patch("gzip.decompress", wraps=gzip.decompress) as decompress:
        assert set(client.rank(ref, 0).tensors) == set(names)
    decompress.assert_called()


def exported():
    import torch

    return torch.export.export(torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU()), (torch.ones(2, 8),))


def test_an_exported_program_is_sent_as_its_saved_graph(tmp_path):
    import torch

    from distattr._model import packed

    program = exported()
    torch.export.save(program, tmp_path / "m.pt2")
    saved = json.loads(zipfile.ZipFile(tmp_path / "m.pt2").read("m/models/model.json"))
    assert json.loads(zipfile.ZipFile(io.BytesIO(packed(program))).read("model/models/model.json")) == saved


def test_pushes_an_exported_program(client):
    ref = client.push("exported", exported(), {"mesh": "tp=2", "shard": {"0.weight": "[tp, _]"}})
    assert client.rank(ref, 1).tensors["0.weight"].ranges == (((8, 16),), ((0, 8),))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_pushed_program_keeps_its_ties(client, tmp_path, device):
    import torch

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            # As in T5, the tied weight's first name is of a module that never runs.
            self.shared, self.embed = torch.nn.Embedding(6, 4), torch.nn.Embedding(6, 4)
            self.embed.weight = self.shared.weight
            self.left, self.right = map(torch.nn.Parameter, torch.ones(2, 4).unbind())

        def forward(self, ids):
            return self.embed(ids) * self.left + self.right

    with torch.device(device):
        models = [torch.export.export(Model(), (torch.zeros(3, dtype=torch.long),))]
    if device == "cpu":
        torch.export.save(models[0], tmp_path / "m.pt2")
        models.append(tmp_path / "m.pt2")
    for model in models:
        tensors = client.rank(client.push("tied-" + device, model, {"mesh": "tp=2"}), 0).tensors
        assert {name: view.aliases for name, view in tensors.items()} == {"shared.weight": ("embed.weight",), "left": (), "right": ()}


def test_installs_and_needs_only_the_standard_library(root, tmp_path):
    source = shutil.copytree(root / "python", tmp_path / "source")
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-build-isolation", "--target", tmp_path / "site", source]
    subprocess.run(pip, check=True)
    assert (tmp_path / "site/distattr/py.typed").exists()
    code = f"import sys; sys.path.insert(0, {str(tmp_path / 'site')!r}); import distattr; distattr.Client().programs()"
    subprocess.run([sys.executable, "-I", "-S", "-c", code], check=True)


def test_search(client, root):
    model, job = root / "testdata" / "tiny-llama.onnx.gz", {"cluster": "H100"}
    found = client.search(model, job, devices=2, top=1)
    (best,) = found["candidates"]
    stored = client.push("searched", model, best["spec"])
    assert client.call("GetPlan", name="searched")["summary"] == best["summary"]
    assert client.search(stored, job, devices=2, top=1) == found
    with pytest.raises(distattr.InvalidArgument, match="aim"):
        client.search(stored, job, devices=2, aim="money")
