"""Environments outside the checkout, in which to install as a user would. `make dist` must have run."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


class Environment:
    """A virtual environment that is not on PATH, and an empty folder to work in.

    It sees the packages of the Python that runs the tests, so that pip needs no index. It finds no Go until `add_go`.
    """

    def __init__(self, folder):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", "--system-site-packages", folder / "venv"], check=True)
        self.bin = folder / "venv" / "bin"
        self.python = self.bin / "python"
        (self.packages,) = folder.glob("venv/lib/python*/site-packages")
        # The Python that runs the tests may itself be in a virtual environment, which is no system's.
        (self.packages / "peers.pth").write_text(sysconfig.get_path("purelib"))

        self.folder = folder / "work"
        self.folder.mkdir()
        self.tools = folder / "tools"
        self.tools.mkdir()
        (self.tools / "git").symlink_to(shutil.which("git"))

        self.variables = {name: value for name, value in os.environ.items() if not name.startswith(("DISTATTR", "PYTHON", "PIP_"))}
        self.variables["PATH"] = str(self.tools)
        self.variables["PYTHONUSERBASE"] = str(folder / "user")
        self.variables["PIP_NO_INDEX"] = "1"
        self.variables["PIP_NO_CACHE_DIR"] = "1"
        # pip reads this one the other way round: 0 turns isolation off.
        self.variables["PIP_NO_BUILD_ISOLATION"] = "0"

    def add_go(self):
        """Puts Go and the system's commands, with its C compiler, on PATH."""
        (self.tools / "go").symlink_to(shutil.which("go"))
        self.variables["PATH"] += os.pathsep + os.defpath

    def run(self, *command, **variables):
        """Returns a command's output, or raises RuntimeError with it."""
        done = subprocess.run(command, cwd=self.folder, env=self.variables | variables, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stdout + done.stderr)
        return done.stdout.strip()

    def pip(self, *arguments, **variables):
        return self.run(self.python, "-m", "pip", *arguments, **variables)

    def package(self, **variables):
        """Returns the folder that distattr is imported from."""
        return Path(self.run(self.python, "-c", "import distattr; print(distattr.__path__[0])", **variables))

    def command(self, **variables):
        """Returns the command that the package would run."""
        return Path(self.run(self.python, "-c", "from distattr._command import find_command; print(find_command())", **variables))

    def commit(self):
        """Returns the commit that the command's version names, which must be the package's version too."""
        version = self.run(self.python, "-c", "from importlib.metadata import version; print(version('distattr'))")
        assert self.run(self.bin / "distattrd", "--version") == f"distattrd version {version}"
        release, _, label = version.partition("+g")
        return self.run("git", "-C", ROOT, "rev-parse", (label.removesuffix(".dirty") or f"v{release}") + "^{commit}")


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def head():
    return subprocess.check_output(["git", "-C", ROOT, "rev-parse", "HEAD"], text=True).strip()


@pytest.fixture(scope="session")
def wheel():
    (only,) = ROOT.glob("dist/*.whl")
    return only
