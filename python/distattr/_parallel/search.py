"""Has the command search for a plan, and fits what it finds to a model's other exports."""

from __future__ import annotations

import json
import warnings
from dataclasses import dataclass

from torch.export import ExportedProgram

from .._errors import InvalidArgument, LayoutError
from . import microbatches
from .export import Arguments, Skeleton, fingerprint
from .pieces import Message, dtype_from
from .program import run
from .world import World

#: The command's exit status if nothing fits.
_DOES_NOT_FIT = 3


@dataclass(frozen=True)
class Found:
    """A plan file that a search has found, as text and as a message."""

    text: str
    spec: Message
    #: The entries of `shard` that the search was given.
    given: list[Message]
    #: The fingerprint of the graph that was searched.
    graph: str

    def plans_for(self, exported: ExportedProgram, plan: bytes) -> list[bytes]:
        """Returns the plan files to try on a graph, in order. `plan` is this one, with any overrides.

        Another graph numbers its activations otherwise, so only the found entries for
        modules can suit it. The overrides keep its weights and inputs as they were found.
        """
        if fingerprint(exported) == self.graph:
            return [plan]
        spec = json.loads(plan)
        of_modules = [entry for entry in spec["shard"] if entry in self.given or entry["match"].endswith((":input", ":output"))]
        choices = [of_modules, self.given] if of_modules != self.given else [self.given]
        return [json.dumps({**spec, "shard": shard}).encode() for shard in choices]


def find(world: World, skeleton: Skeleton, example: Arguments, plan: bytes, trains: bool) -> Found:
    """Searches on rank 0, with the model in its present mode, and returns the result on every rank."""
    spec = world.together(lambda: _parse(plan))
    for rank, other in enumerate(specs := world.gather(spec)):
        if differing := sorted(key for key in other.keys() | specs[0].keys() if other.get(key) != specs[0].get(key)):
            raise InvalidArgument(f"ranks 0 and {rank} were given different plans: they differ in {', '.join(differing)}")
    if trains and not spec.get("optimizer"):
        spec = {**spec, "optimizer": {"kind": "adamw"}}
    if compute := (spec.get("precision") or {}).get("compute"):
        world.together(lambda: skeleton.convert(dtype_from(compute)))

    def search() -> list[str] | None:
        if world.rank:
            return None
        exported = skeleton.export(_one_microbatch(example, spec))
        return [_search(exported, spec, world.size), fingerprint(exported)]

    text, graph = world.gather(world.together(search))[0]
    return Found(text, world.together(lambda: _parse(text.encode())), spec["shard"], graph)


def _parse(plan: bytes) -> Message:
    return run(["spec", "plan"], plan)


def _one_microbatch(example: Arguments, spec: Message) -> Arguments:
    """Returns the part of the example that a plan's graph is of."""
    whole = int(spec.get("globalBatch") or 0)
    microbatches.check_global_batch(example, whole)
    batch = next((int(dim["value"]) for dim in spec["dims"] if dim["name"] == "batch"), 0)
    count = spec.get("microbatches") or (spec.get("pipeline") or {}).get("microbatches") or (whole // batch if batch > 0 else 1)
    if count <= 1:
        return example
    return microbatches.one_microbatch(example, microbatches.batched_inputs(example, count), count)


def _search(exported: ExportedProgram, spec: Message, ranks: int) -> str:
    devices = [] if spec["mesh"] else [f"--devices={ranks}"]
    result = run(["search", "model.pt2", "--spec=plan", "--top=1", *devices], json.dumps(spec).encode(), exported, (0, _DOES_NOT_FIT))
    best = result["candidates"][0]
    if best["rejected"]:
        advice = f"; one was found that fits on {result['fewestDevices']} devices" if result["fewestDevices"] else ""
        reason = best["rejected"].partition("\n")[0]
        raise LayoutError(f"the search found no plan that fits. The nearest, on the mesh {best['spec']['mesh']}: {reason}{advice}")
    # The plan's own warnings come when it is lowered.
    for warning in result["warnings"]:
        if warning not in best["warnings"]:
            warnings.warn(f"the search: {warning}", stacklevel=8)
    text: str = result["planFile"]
    return text
