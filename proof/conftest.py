import json
import os
import pathlib
import subprocess

import pytest

ROOT = pathlib.Path(__file__).resolve().parent.parent


@pytest.fixture(scope="session")
def testdata():
    return ROOT / "testdata"


@pytest.fixture(scope="session")
def distattrd():
    """Runs the built binary, and returns the JSON that it prints."""
    binary = os.environ.get("DISTATTRD", ROOT / "bin" / "distattrd")

    def run(*args):
        done = subprocess.run([binary, *map(str, args), "--json"], capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise RuntimeError(done.stderr)
        return json.loads(done.stdout)

    return run


@pytest.fixture
def complete(distattrd, tmp_path):
    """Plans a model file, and returns the completed program and the plan's report."""

    def run(model, spec, report=True):
        path = tmp_path / "plan.json"
        path.write_text(json.dumps(spec))
        program = distattrd("export", model, "--spec", path, "--format", "json")
        return program, distattrd("plan", model, "--spec", path) if report else None

    return run
