"""Builds the distattr package. pyproject.toml has the metadata, and the repository's root has links to both files.

Run from the root, this also compiles the distattrd command into the wheel. Run from python/, it gives the client alone and needs no Go.
"""

import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path

from setuptools import Command, setup
from setuptools.command.sdist import sdist
from setuptools.errors import ExecError

#: The release that has no tag.
FIRST_RELEASE = (0, 1, 0)


def git(root: Path, *arguments: str) -> str:
    # With --git-dir, a tree that is no clone does not get the history of a repository around it.
    command = ["git", "--git-dir=.git", *arguments]
    return subprocess.run(command, cwd=root, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def releases(tags: str) -> list[tuple[int, int, int]]:
    return [(int(major), int(minor), int(patch)) for major, minor, patch in re.findall(r"^v(\d+)\.(\d+)\.(\d+)$", tags, re.MULTILINE)]


def version(root: Path) -> str:
    """Returns 1.2.3 at the tag v1.2.3, and after it 1.2.4.devN+gCOMMIT, where the history has N commits.

    N is 0 if the history is not all there. Uncommitted changes to tracked files add .dirty.
    """
    try:
        commit = git(root, "rev-parse", "--short=12", "HEAD")
    except (OSError, subprocess.CalledProcessError):
        return after(FIRST_RELEASE, "0", "unknown")
    dirty = git(root, "status", "--porcelain", "--untracked-files=no")
    label = f"g{commit}.dirty" if dirty else f"g{commit}"

    tagged = releases(git(root, "tag", "--points-at", "HEAD"))
    if tagged:
        release = ".".join(map(str, max(tagged)))
        return f"{release}+{label}" if dirty else release

    latest = max([FIRST_RELEASE, *releases(git(root, "tag", "--merged", "HEAD"))])
    shallow = git(root, "rev-parse", "--is-shallow-repository") == "true"
    commits = "0" if shallow else git(root, "rev-list", "--count", "HEAD")
    return after(latest, commits, label)


def after(release: tuple[int, int, int], commits: str, label: str) -> str:
    major, minor, patch = release
    return f"{major}.{minor}.{patch + 1}.dev{commits}+{label}"


class BuildCommand(Command):  # type: ignore[misc]  # setuptools has no annotations
    """Compiles distattrd as the wheel's one script, so that pip puts the binary itself on PATH, with no launcher."""

    def initialize_options(self) -> None:
        """There are no options."""

    def finalize_options(self) -> None:
        """There are no options."""

    def get_source_files(self) -> list[str]:
        """Go finds its own sources."""
        return []

    def run(self) -> None:
        if not shutil.which("go"):
            raise ExecError(
                "Go is needed to build the distattrd command, and there is no `go` on PATH. "
                "Install Go and a C compiler, or install a wheel. `pip install ./python` gives the client alone."
            )
        output = Path(self.get_finalized_command("build").build_scripts, "distattrd")
        flags = f"-s -X github.com/distattr/distattrd/internal/cli.version={self.distribution.get_version()}"
        # With no C compiler, Go's default is to leave CUDA out without a word. The platform must be that of the wheel's tag.
        environment = {"CGO_ENABLED": "1", **os.environ, "GOOS": "", "GOARCH": ""}
        built = subprocess.run(["go", "build", "-buildvcs=false", "-ldflags", flags, "-o", output, "./cmd/distattrd"], env=environment)
        if built.returncode:
            raise ExecError("Go could not build the distattrd command. It needs a C compiler, and the release of Go that go.mod names.")


class RefuseSdist(sdist):  # type: ignore[misc]
    """An sdist of the root would lack the Go sources, and so could not be installed."""

    def run(self) -> None:
        raise ExecError("The command has no sdist: build a wheel, as with `make dist` or `python -m build --wheel`, or install from git")


def main() -> None:
    # setuptools packs whatever an earlier build left in its folders, so each build has new ones.
    with tempfile.TemporaryDirectory() as scratch:
        options = {"build": {"build_base": scratch}, "egg_info": {"egg_base": scratch}}
        if Path("python/distattr").is_dir():
            # The command links this machine's C library, so the tag is a plain one such as linux_x86_64, and not manylinux.
            options["bdist_wheel"] = {"plat_name": sysconfig.get_platform()}
            setup(
                version=version(Path(".")),
                package_dir={"": "python"},
                scripts=["distattrd"],
                cmdclass={"build_scripts": BuildCommand, "sdist": RefuseSdist},
                options=options,
            )
        elif Path("PKG-INFO").exists():
            # The client's own sdist has no git, but records its version.
            setup(version=metadata.Distribution.at(".").version, options=options)
        else:
            setup(version=version(Path("..")), options=options)


if __name__ == "__main__":
    main()
