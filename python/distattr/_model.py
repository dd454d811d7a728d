"""Turns a model into the bytes that a push sends."""

from __future__ import annotations

import gzip
import io
import json
import os
import sys
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.export import ExportedProgram

_GZIP, _ZIP = b"\x1f\x8b", b"PK\x03\x04"
_QUANTISERS_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")


def packed(model: str | os.PathLike[str] | bytes | ExportedProgram) -> bytes:
    """Returns a model file, gzipped unless it is packed already. The server unpacks only one layer."""
    if isinstance(model, (str, os.PathLike)):
        model = _read(Path(model))
    if isinstance(model, bytes):
        return model if model.startswith((_GZIP, _ZIP)) else gzip.compress(model, 1, mtime=0)
    if "torch" not in sys.modules or not isinstance(model, sys.modules["torch"].export.ExportedProgram):
        raise TypeError(f"a model is a path, bytes or an ExportedProgram, not {type(model).__name__}")
    return _archive(model)


def _read(path: Path) -> bytes:
    """Returns a file, or a folder's config. The server sees no folder, so a quantiser's own file goes inside the config."""
    if path.is_dir():
        if any(path.glob("[!.]*.safetensors")):
            raise IsADirectoryError(f"{path} is a checkpoint: push it with the distattrd command, or name its config.json")
        path = path / "config.json"
    beside = [file for file in map(path.with_name, _QUANTISERS_FILES) if file.exists()]
    if path.name != "config.json" or not beside:
        return path.read_bytes()
    config = json.loads(path.read_bytes())
    return json.dumps(config | {file.name: json.loads(file.read_bytes()) for file in beside}).encode()


def _archive(program: ExportedProgram) -> bytes:
    """Returns a .pt2 archive in which one byte stands for each storage, so that ties show and no weight is read."""
    storages: dict[int, str] = {}
    weights = {}
    for name, tensor in program.state_dict.items():
        path = storages.setdefault(tensor.untyped_storage()._cdata, f"weight_{len(storages)}")
        view = {"dtype": str(tensor.dtype), "sizes": tensor.shape, "strides": tensor.stride(), "storage_offset": tensor.storage_offset()}
        weights[name] = {"path_name": path, "tensor_meta": view}
    files = {f"data/weights/{path}": b"\0" for path in storages.values()}
    files["data/weights/model_weights_config.json"] = json.dumps({"config": weights}).encode()
    files["models/model.json"] = _graph_json(program)
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for path, contents in files.items():
            # A ZipInfo has a fixed date, so the same program gives the same bytes.
            archive.writestr(zipfile.ZipInfo(f"model/{path}"), contents, zipfile.ZIP_DEFLATED, 1)
    return data.getvalue()


def _graph_json(program: ExportedProgram) -> bytes:
    """Returns what torch.export.save writes as models/model.json, without touching the weights."""
    import torch
    from torch._export.serde import schema, serialize

    graph = serialize.GraphModuleSerializer(program.graph_signature, program.module_call_graph)
    record = schema.ExportedProgram(
        graph_module=graph.serialize(program.graph_module),
        opset_version={"aten": torch._C._get_max_operator_version()},
        range_constraints=serialize.serialize_range_constraints(program.range_constraints),
        schema_version=schema.SchemaVersion(*schema.SCHEMA_VERSION),
        verifiers=[verifier.dialect for verifier in program.verifiers],
        torch_version=torch.__version__,
    )
    return serialize._to_json_bytes(record)
