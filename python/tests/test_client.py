import json
import shutil
import socket
import subprocess
import sys
import threading
import zipfile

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


def exported():
    import torch

    return torch.export.export(torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU()), (torch.ones(2, 8),))


def test_an_exported_program_is_sent_as_its_saved_graph(tmp_path):
    import torch

    from distattr._client import _model_bytes

    program = exported()
    torch.export.save(program, tmp_path / "m.pt2")
    saved = json.loads(zipfile.ZipFile(tmp_path / "m.pt2").read("m/models/model.json"))
    assert json.loads(_model_bytes(program)) == saved


def test_pushes_an_exported_program(client):
    ref = client.push("exported", exported(), {"mesh": "tp=2", "shard": {"0.weight": "[tp, _]"}})
    assert client.rank(ref, 1).tensors["0.weight"].ranges == (((8, 16),), ((0, 8),))


def test_installs_and_needs_only_the_standard_library(root, tmp_path):
    source = shutil.copytree(root / "python", tmp_path / "source")
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-build-isolation", "--target", tmp_path / "site", source]
    subprocess.run(pip, check=True)
    assert (tmp_path / "site/distattr/py.typed").exists()
    code = f"import sys; sys.path.insert(0, {str(tmp_path / 'site')!r}); import distattr; distattr.Client().programs()"
    subprocess.run([sys.executable, "-I", "-S", "-c", code], check=True)
