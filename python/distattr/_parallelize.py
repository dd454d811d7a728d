"""The one call that trains."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from ._attach import Attachment
from ._client import Client
from ._views import Ref

if TYPE_CHECKING:
    import torch

    from ._parallel.module import ParallelModule


def parallelize(
    model: torch.nn.Module,
    example_args: Any,
    plan: Mapping[str, Any] | str | os.PathLike[str] | Ref,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    weights: str | os.PathLike[str] | Attachment | None = None,
    local: bool | Literal["inputs", "outputs"] = False,
    device: torch.device | str | None = None,
    client: Client | None = None,
    search: bool = False,
) -> ParallelModule:
    """Returns a module that computes what `model` does, and holds only this rank's shards.

    Every rank of the default process group calls this, and then uses the result
    alike. A fault on one rank raises on all. `model` is left as it is.

    `example_args` is a whole batch as `forward` takes it: a tuple, one tensor,
    or a dict of keyword arguments. Only its shapes and types count. `plan` is a
    plan file as a dict, as text or by its path, or a stored program's name or
    Ref, whose plan file is used. With `search`, the fastest layout that fits is
    found for whatever the plan leaves open, which may be everything: `{}`.

    The shards start as rank 0's values, or as `weights`: a safetensors file or
    folder, a distributed checkpoint's folder, or an attachment, whose memory is
    used in place. With `local`, the module takes or gives this rank's shards in
    place of whole tensors. `device` defaults to the model's GPU, or else to the
    process group's device.
    """
    from ._parallel.build import build

    return build(model, example_args, example_kwargs, plan, weights, local, device, client, search)
