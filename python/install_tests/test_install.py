"""Each way to install, but for a git URL, which the tutorial's test takes."""

import platform
import shutil
import zipfile

import pytest


def other_command(folder):
    folder.mkdir(parents=True, exist_ok=True)
    command = folder / "distattrd"
    command.write_text("#!/bin/sh\n")
    command.chmod(0o755)
    return command


def test_the_wheel_has_the_package_the_command_and_the_licence(wheel, root):
    assert wheel.name.endswith(f"-py3-none-linux_{platform.machine()}.whl")
    stem = wheel.name.partition("-py3-")[0]
    sources = [*root.glob("python/distattr/**/*.py"), root / "python/distattr/py.typed"]
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
        assert packed == {f"{stem}.data/scripts/distattrd", *(str(source.relative_to(root / "python")) for source in sources)}
        assert archive.read(f"{stem}.dist-info/licenses/LICENSE") == (root / "LICENSE").read_bytes()


def test_the_wheel_installs_the_binary_itself(environment, wheel, head):
    environment.pip("install", wheel)
    command = environment.bin / "distattrd"
    assert command.read_bytes().startswith(b"\x7fELF")
    assert environment.commit() == head
    assert "CGO_ENABLED=1" in environment.run(shutil.which("go"), "version", "-m", command)

    environment.pip("uninstall", "--yes", "distattr")
    assert not command.exists()


def test_the_variable_comes_before_the_wheel_and_that_before_the_path(environment, wheel, tmp_path):
    environment.pip("install", wheel)
    named = other_command(tmp_path / "named")
    on_path = other_command(environment.tools)
    assert environment.command(DISTATTRD=str(named)) == named
    assert environment.command() == environment.bin / "distattrd"
    (environment.bin / "distattrd").unlink()
    assert environment.command() == on_path


def test_a_user_install_finds_its_command(environment, wheel, tmp_path):
    environment.pip("install", "--user", wheel)
    assert environment.command() == tmp_path / "user/bin/distattrd"


def test_a_target_install_finds_its_command(environment, wheel, tmp_path):
    target = tmp_path / "lib/target"
    environment.pip("install", "--target", target, wheel)
    # This is the path that pip records.
    other_command(tmp_path / "bin")
    assert environment.command(PYTHONPATH=str(target)) == target / "bin/distattrd"


@pytest.mark.parametrize("editable", [False, True])
def test_the_root_installs_both(environment, root, head, editable):
    environment.add_go()
    environment.pip("install", *(["--editable"] if editable else []), root)
    assert environment.package().parent == (root / "python" if editable else environment.packages)
    assert environment.command() == environment.bin / "distattrd"
    assert environment.commit() == head


def test_the_root_says_that_it_needs_go(environment, root):
    with pytest.raises(RuntimeError, match="Go is needed to build the distattrd command"):
        environment.pip("install", root)


def test_the_root_does_not_leave_cuda_out_for_want_of_a_compiler(environment, root):
    environment.add_go()
    environment.variables.pop("CC", None)
    with pytest.raises(RuntimeError, match="It needs a C compiler"):
        environment.pip("install", root, PATH=str(environment.tools))


def test_the_client_installs_with_no_go(environment, root):
    environment.pip("install", root / "python")
    assert environment.package().parent == environment.packages
    assert list(environment.packages.glob("distattr-*.dist-info/licenses/LICENSE"))
    with pytest.raises(RuntimeError, match="this install of distattr lacks it"):
        environment.command()


def test_a_build_takes_nothing_from_an_earlier_one(environment, root, tmp_path):
    """The copy has no git and no file above it, as in a container's build."""
    source = shutil.copytree(root / "python", tmp_path / "source", symlinks=True)
    removed = source / "distattr/removed.py"
    removed.touch()
    environment.pip("wheel", source)
    removed.unlink()
    environment.pip("wheel", source)
    with zipfile.ZipFile(environment.folder / "distattr-0.1.1.dev0+unknown-py3-none-any.whl") as archive:
        assert "distattr/__init__.py" in archive.namelist()
        assert "distattr/removed.py" not in archive.namelist()


def test_only_the_client_has_an_sdist(environment, root):
    build = "import os, sys, setuptools.build_meta as backend; os.chdir(sys.argv[1]); backend.build_sdist(sys.argv[2])"
    with pytest.raises(RuntimeError, match="The command has no sdist"):
        environment.run(environment.python, "-c", build, root, environment.folder)

    environment.run(environment.python, "-c", build, root / "python", environment.folder)
    (sdist,) = environment.folder.glob("*.tar.gz")
    environment.pip("wheel", sdist)
    assert (environment.folder / sdist.name.replace(".tar.gz", "-py3-none-any.whl")).exists()
