"""Exports a model whose weights are not there."""

from __future__ import annotations

import copy
import hashlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree

from .._errors import InvalidArgument
from .watch import watching


def named_tensors(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the parameters and then the buffers, a tied one under each of its names."""
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)


def fingerprint(exported: ExportedProgram) -> str:
    """Is equal for graphs whose ops have the same names, kinds and shapes."""
    nodes = [f"{node.name} {node.target} {getattr(node.meta.get('val'), 'shape', '')}" for node in exported.graph.nodes]
    return hashlib.sha256("\n".join(nodes).encode()).hexdigest()


@dataclass(frozen=True)
class Arguments:
    """The arguments of one call of `forward`, flattened. Which of them were passed by keyword makes no difference."""

    leaves: list[Any]
    #: Each leaf as Python writes it, such as `batch['ids']`.
    names: list[str]
    structure: pytree.TreeSpec

    @staticmethod
    def of(signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InvalidArgument(f"the arguments do not suit the model's forward: {error}") from error
        paths, structure = pytree.tree_flatten_with_path((bound.args, dict(sorted(bound.kwargs.items()))))
        by_position = [p.name for p in signature.parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]

        def name(path: Sequence[Any]) -> str:
            index = getattr(path[1], "idx", None)
            first = path[1].key if index is None else by_position[index] if index < len(by_position) else f"args[{index}]"
            return f"{first}{pytree.keystr(tuple(path[2:]))}"

        return Arguments([leaf for _, leaf in paths], [name(path) for path, _ in paths], structure)

    def with_leaves(self, leaves: list[Any]) -> Arguments:
        return Arguments(leaves, self.names, self.structure)

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: leaf for name, leaf in zip(self.names, self.leaves, strict=True) if isinstance(leaf, torch.Tensor)}


class Skeleton:
    """A copy of a model in which every parameter and buffer is a fake tensor, so that it can be exported again at any time."""

    def __init__(self, model: torch.nn.Module, device: torch.device) -> None:
        self.device = device
        #: That of its parameters and floating-point inputs, once it has been converted.
        self.dtype: torch.dtype | None = None
        self._mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
        fakes: dict[int, Any] = {}
        for name, tensor in named_tensors(model):
            if torch.nn.parameter.is_lazy(tensor) or hasattr(tensor, "device_mesh"):
                raise InvalidArgument(f"the model's {name!r} is lazy or sharded already; parallelize takes plain tensors of known shape")
            fake = self.fake(tensor.shape, tensor.dtype)
            fakes[id(tensor)] = torch.nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else fake
        try:
            self.model = copy.deepcopy(model, fakes)
        except Exception as error:
            raise InvalidArgument(f"the model cannot be copied with copy.deepcopy: {error}") from error
        self.signature = inspect.signature(self.model.forward)
        self._move_attributes()

    def fake(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        with self._mode:
            return torch.empty(shape, dtype=dtype, device=self.device)

    def convert(self, dtype: torch.dtype) -> None:
        """Gives the parameters another dtype, as FSDP's mixed precision does. Buffers keep theirs."""
        self.dtype = dtype
        converted = {old: torch.nn.Parameter(self._like(old), old.requires_grad) for old in self.model.parameters()}
        for module in self.model.modules():
            for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                setattr(module, name, converted[old])

    def _like(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a fake parameter or input. One of 8 bits or fewer is quantised, and is never converted."""
        is_converted = tensor.is_floating_point() and tensor.itemsize > 1
        return self.fake(tensor.shape, self.dtype if self.dtype and is_converted else tensor.dtype)

    def _move_attributes(self) -> None:
        """Puts the tensors that are plain attributes on the device. They are constants of the graph."""
        for module in self.model.modules():
            for name, value in vars(module).items():
                if isinstance(value, torch.Tensor) and not value.is_meta and value.ndim:
                    vars(module)[name] = value.to(self.device)

    def export(self, example: Arguments) -> ExportedProgram:
        """Exports the model in its present mode. Its inputs have the names of forward's arguments."""
        # Each input is a tensor of its own, since one that is passed twice would become one input.
        leaves = [self._like(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in example.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, example.structure)
        try:
            with torch.enable_grad(), watching(self.model) as findings:
                exported = torch.export.export(self.model, args, kwargs, strict=False)
        except Exception as error:
            cause = "\n".join(str(error).strip().splitlines()[:3])
            if "transformers.cache_utils" in str(error):
                cause = "it returns a cache of keys and values. Training needs none, so set model.config.use_cache = False"
            raise InvalidArgument(f"the model does not export with torch.export: {type(error).__name__}: {cause}") from error
        findings.report()
        _name_inputs(exported, example.names)
        return exported


def _name_inputs(exported: ExportedProgram, names: Sequence[str]) -> None:
    """Undoes what export does to an argument's name, such as putting it in lower case."""
    nodes = {node.name: node for node in exported.graph.nodes}
    inputs = [spec for spec in exported.graph_signature.input_specs if spec.kind is InputKind.USER_INPUT]
    for spec, name in zip(inputs, names, strict=True):
        old = spec.arg.name
        if name.isidentifier() and name not in nodes and isinstance(nodes[old].meta.get("val"), torch.Tensor):
            nodes[old].name = nodes[old].target = name
            exported.graph_signature.replace_all_uses(old, name)
