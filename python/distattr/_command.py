"""Runs the distattrd command, which plans with no server."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from ._errors import Error, InvalidArgument, LayoutError

#: The command's exit status if a plan does not fit.
DOES_NOT_FIT = 3


def find_command() -> str:
    """Returns the command that $DISTATTRD names, or else the wheel's, or else the one on PATH."""
    named = os.environ.get("DISTATTRD")
    found = shutil.which(named) if named else _wheel_command() or shutil.which("distattrd")
    if named and not found:
        raise Error(f"DISTATTRD is {named!r}, which is no program")
    if not found:
        raise Error(
            "the distattrd command plans the model, and this install of distattr lacks it: "
            "install the wheel or the repository's root, or put the command on PATH, or set DISTATTRD to it"
        )
    return os.path.abspath(found)


def _wheel_command() -> str | None:
    """Returns the command that was installed with the package, whether or not its folder is on PATH."""
    places = [Path(__file__).parent / "bin" / "distattrd"]
    # A source tree's egg-info has no RECORD, and is no install.
    installed = next((found for found in metadata.distributions(name="distattr") if found.read_text("RECORD")), None)
    if installed:
        # pip install --target moves the command here, after it has recorded another path.
        places.append(Path(str(installed.locate_file("bin/distattrd"))))
        places += [Path(file.locate()) for file in installed.files or () if file.name == "distattrd"]
    return next((str(place) for place in places if shutil.which(str(place))), None)


def execute(arguments: Sequence[str], files: Mapping[str, bytes], accepted: Sequence[int] = (0,)) -> tuple[str, str]:
    """Returns the standard output and error of the command, run in a folder that has the files. Its exit status must be accepted."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        done = subprocess.run([find_command(), *arguments], cwd=folder, capture_output=True, check=False)
    complaints = done.stderr.decode(errors="replace")
    if done.returncode < 0:
        raise Error(f"the distattrd command was ended by signal {-done.returncode}; 9 may mean that memory ran out")
    if done.returncode not in accepted:
        raise InvalidArgument(complaints.strip().removeprefix("distattrd: "))
    return done.stdout.decode(), complaints


def ask(arguments: Sequence[str], files: Mapping[str, bytes], accepted: Sequence[int] = (0,)) -> dict[str, Any]:
    """Returns the command's answer, in protobuf JSON."""
    output, _ = execute([*arguments, "--json"], files, accepted)
    message: dict[str, Any] = json.loads(output)
    return message


def parse_plan(plan: bytes) -> dict[str, Any]:
    """Returns a plan file as a Spec."""
    return ask(["spec", "plan"], {"plan": plan})


def search_plan(arguments: Sequence[str], files: Mapping[str, bytes]) -> tuple[str, list[str]]:
    """Returns the best plan file, and the search's warnings that are not that plan's own. Raises LayoutError if none fits."""
    result = ask(["search", *arguments, "--top=1"], files, (0, DOES_NOT_FIT))
    best = result["candidates"][0]
    if best["rejected"]:
        advice = f"; one was found that fits on {result['fewestDevices']} devices" if result["fewestDevices"] else ""
        reason = best["rejected"].partition("\n")[0]
        mesh = best["spec"]["mesh"] or best["summary"]["mesh"]
        raise LayoutError(f"the search found no plan that fits. The nearest, on the mesh {mesh}: {reason}{advice}")
    return result["planFile"], [f"the search: {warning}" for warning in result["warnings"] if warning not in best["warnings"]]
