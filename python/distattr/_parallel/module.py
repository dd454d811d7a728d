"""The module that parallelize returns."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict as dcp_state

from .._errors import InvalidArgument, LayoutError
from .._views import Ranges
from .batches import BatchCheck
from .code import around_compiled, uncompiled
from .export import Arguments
from .optimizers import note_shard
from .shard import Shard
from .variants import Variant, Variants
from .weights import Weight

_FLAT = dcp_state.StateDictOptions(flatten_optimizer_state_dict=True)
#: What a rank tells the others before a call: that a frozen parameter now requires a gradient, or that the call is wrong.
_THAWED, _FAILED = 1, 2


class _Part(torch.nn.Module):
    """Holds the shards of one of the model's modules, under the same names."""


class ParallelModule(torch.nn.Module):
    """Computes what a model does, from this rank's shards. Every rank calls each method, in the same order."""

    def __init__(self, variants: Variants, first: Variant, weights: Sequence[Weight], shards: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._variants, self._first, self._weights = variants, first, weights
        self._batches = BatchCheck(variants.world)
        self._held = {name: weight for weight in weights if weight.type for name in weight.names}
        self._parts = self._mirror(variants.skeleton.model)
        #: By name, the dict of its module in which each shard is.
        self._slots: dict[str, tuple[dict[str, Any], str]] = {}
        originals = dict(variants.skeleton.model.named_parameters(remove_duplicate=False))
        frozen = set(variants.frozen)
        for weight in weights:
            if weight.type:
                shard = shards[weight.names[0]]
                if weight.is_parameter:
                    shard = torch.nn.Parameter(shard, originals[weight.names[0]].requires_grad and frozen.isdisjoint(weight.names))
                self._register(weight, shard)
        self.register_state_dict_post_hook(_wrap_shards)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(_unwrap_shards)  # type: ignore[no-untyped-call]

    def _mirror(self, model: torch.nn.Module) -> list[torch.nn.Module]:
        """Adds a module for each of the model's, and returns them in its order."""
        parts: dict[str, torch.nn.Module] = {}
        for path, module in model.named_modules(remove_duplicate=False):
            parts[path] = _Part() if path else self
            parts[path].training = module.training
            if path:
                owner, _, name = path.rpartition(".")
                parts[owner].add_module(name, parts[path])
        return list(parts.values())

    def _register(self, weight: Weight, shard: torch.Tensor) -> None:
        if weight.is_parameter and weight.is_cut:
            note_shard(shard, weight)
        for name in weight.names:
            path, _, attribute = name.rpartition(".")
            owner = self.get_submodule(path)
            if isinstance(shard, torch.nn.Parameter):
                owner.register_parameter(attribute, shard)
            else:
                owner.register_buffer(attribute, shard, weight.is_saved)
            self._slots[name] = owner._parameters if weight.is_parameter else owner._buffers, attribute

    def __deepcopy__(self, memo: dict[int, Any]) -> ParallelModule:
        """Returns a module with shards of its own, as a running average of the weights needs. The programs are shared."""
        shards = {name: slots[attribute].detach().clone() for name, (slots, attribute) in self._slots.items()}
        twin = ParallelModule(self._variants, self._first, self._weights, shards)
        for ours, theirs in zip(self._parts, twin._parts, strict=True):
            theirs.training = ours.training
        for parameter, copied in zip(self.parameters(), twin.parameters(), strict=True):
            copied.requires_grad_(parameter.requires_grad)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        raise InvalidArgument("a parallel module belongs to its process group, and cannot be pickled; save its state_dict")

    @property
    def plan_file(self) -> str:
        """The plan file's text: that which a search found, or else that which was given."""
        return self._variants.plan_file

    def train(self, mode: bool = True) -> ParallelModule:
        """Sets the mode as the model's own `train` does."""
        model = self._variants.skeleton.model
        model.train(mode)
        for part, (_, module) in zip(self._parts, model.named_modules(remove_duplicate=False), strict=True):
            part.training = module.training
        return self

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> ParallelModule:
        for weight in self._held.values():
            probe = torch.empty(0, dtype=weight.dtype, device=self._variants.skeleton.device)
            if ((changed := fn(probe)).dtype, changed.device) != (probe.dtype, probe.device):
                raise InvalidArgument("the plan is made for one type and device: convert the model before parallelize, or pass it device=")
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    @around_compiled
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        variant, tensors, inputs, seed = self._prepare(args, kwargs)
        return variant.caller.call(tensors, inputs, seed)

    @uncompiled
    def _prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Variant, dict[str, torch.Tensor], list[torch.Tensor], int]:
        """Checks a call, and that all ranks make it alike."""
        variants, world = self._variants, self._variants.world
        try:
            inputs = self._inputs(Arguments.of(variants.skeleton.signature, args, kwargs))
        except Exception as error:
            world.largest([_FAILED, 0, 0])
            raise world.first_error(error) from error
        mode = variants.mode(self._parts, inputs)
        state = zlib.crc32(repr((mode, torch.is_grad_enabled())).encode()) >> 1
        tensors = {name: slots[attribute] for name, (slots, attribute) in self._slots.items()}
        thawed = [name for name in variants.frozen if tensors[name].requires_grad and torch.is_grad_enabled()]
        news, most, least = world.largest([_THAWED if thawed else 0, state, -state])
        if news == _FAILED:
            raise world.first_error(None)
        if most != -least:
            raise InvalidArgument("the ranks differ in train or eval mode, in autocast, in no_grad, or in which inputs require a gradient")
        if not variants.options.local_inputs:
            self._batches.check(inputs, state)
        if news == _THAWED:
            variants.thaw(thawed, mode)
        variant = variants.get(mode)
        # The seed comes from PyTorch's own generator, so that torch.manual_seed makes a run repeat.
        seed = world.largest([int(torch.randint(2**31 - 1, (), device="cpu"))])[0] if variant.is_random else 0
        return variant, tensors, list(inputs.values()), seed

    def _inputs(self, given: Arguments) -> dict[str, torch.Tensor]:
        example = self._variants.example
        if given.structure != example.structure:
            raise InvalidArgument(f"the module was made for the arguments {example.names}, but is given {given.names}, or nested otherwise")
        shapes = iter(self._first.input_shapes)
        for name, leaf, wanted in zip(example.names, given.leaves, example.leaves, strict=True):
            if not isinstance(wanted, torch.Tensor):
                if isinstance(leaf, torch.Tensor) or leaf != wanted:
                    raise InvalidArgument(f"the argument {name!r} was {wanted!r} in the example, which the graph has baked in")
                continue
            shape = next(shapes)
            if not isinstance(leaf, torch.Tensor):
                raise InvalidArgument(f"the input {name!r} must be a tensor, not {type(leaf).__name__}")
            if shape is not None and (leaf.shape, leaf.dtype) != (shape, wanted.dtype):
                found, needed = f"{list(leaf.shape)} of {leaf.dtype}", f"{list(shape)} of {wanted.dtype}"
                raise InvalidArgument(f"the input {name!r} has shape {found}, but the module was made for {needed}")
        return given.tensors()

    def ranges(self, name: str) -> tuple[Ranges, ...] | None:
        """Returns, for each dim of a parameter, a buffer or an input, the half-open ranges that this rank holds.

        Under a pipeline it is None for another stage's tensor, and an input's are those of one microbatch.
        """
        inputs = dict(zip(self._variants.example.tensors(), self._first.runner.inputs, strict=True))
        weight = next((weight for weight in self._weights if name in weight.names), None)
        if weight is None and name not in inputs:
            raise InvalidArgument(f"the model has no parameter, buffer or input {name!r}")
        own = weight.type if weight else inputs[name].type
        return own.held.dims if own else None

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Does what torch.nn.utils.clip_grad_norm_ would do to the whole model, and returns the norm. That function sees only one rank."""
        world, norms = self._variants.world, []
        for name, parameter in self.named_parameters():
            own = self._held[name].type
            if parameter.grad is not None and own and own.owned and own.owned.size:
                wide = torch.promote_types(parameter.dtype, torch.float32)
                norms.append(torch.linalg.vector_norm(own.owned.take(parameter.grad), norm_type, dtype=wide).double())
        total = torch.stack([*norms, torch.zeros((), dtype=torch.float64, device=self._variants.skeleton.device)]).to(world.device)
        if math.isinf(norm_type):
            total = total.max().nan_to_num(torch.inf, torch.inf)
            dist.all_reduce(total, dist.ReduceOp.MAX)
        else:
            total = total.pow(norm_type).sum()
            dist.all_reduce(total)
            total = total.pow(1 / norm_type)
        if all(weight.dtype != torch.float64 for weight in self._weights):
            total = total.float()
        torch.nn.utils.clip_grads_with_norm_(list(self.parameters()), max_norm, total)
        return total

    @torch.no_grad()
    def full_state_dict(self) -> dict[str, torch.Tensor]:
        """Returns the whole model's state dict on every rank, on the host. A device holds one whole tensor at a time."""
        state = {}
        for weight in self._weights:
            if not weight.is_saved:
                continue
            whole = torch.zeros(weight.shape, dtype=weight.dtype, device=self._variants.world.device)
            if weight.type and weight.type.owned:
                slots, attribute = self._slots[weight.names[0]]
                part = whole.new_zeros(weight.type.shape)
                weight.type.owned.put(part, weight.type.owned.take(slots[attribute]).to(part.device))
                weight.type.held.put(whole, part)
            if whole.numel():
                dist.all_reduce(whole.view(-1).view(torch.uint8))  # each byte is zero on all ranks but one
            state.update(dict.fromkeys(weight.names, whole.cpu()))
        return state

    def optimizer_state_dict(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """Returns an optimiser's state under keys that mean the same on every stage, for torch.distributed.checkpoint."""
        return dcp_state.get_optimizer_state_dict(self, optimizer, options=_FLAT)

    def load_optimizer_state_dict(self, optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
        """Is the inverse of `optimizer_state_dict`."""
        dcp_state.set_optimizer_state_dict(self, optimizer, state, options=_FLAT)


def _wrap_shards(module: ParallelModule, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name, weight in module._held.items():
        if prefix + name in state and weight.is_cut:
            state[prefix + name] = weight.wrap(state[prefix + name].detach())


def _unwrap_shards(module: ParallelModule, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Leaves this rank's part of each entry, which may be whole or a shard."""
    for weight in module._weights:
        for key in [prefix + name for name in weight.names if prefix + name in state]:
            value = state[key]
            if weight.type is None:
                del state[key]
            elif isinstance(value, Shard) and value.ranges == weight.type.held.dims:
                state[key] = value.local
            elif not isinstance(value, Shard) and value.shape == weight.shape:
                state[key] = weight.type.held.take(value)
            else:
                raise LayoutError(f"{key!r} is neither whole, of shape {list(weight.shape)}, nor this rank's shard under this plan")
