"""Runs the sh blocks of docs/tutorial.md in one shell, as a reader would."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile

import pytest


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def activate(environment):
    """Adds the scripts that pip and PyTorch would have installed. The peers' own would start the peers' Python."""
    for name, module in ("pip", "pip"), ("torchrun", "torch.distributed.run"):
        script = environment.bin / name
        script.write_text(f'#!/bin/sh\nexec "{environment.python}" -m {module} "$@"\n')
        script.chmod(0o755)
    environment.variables["PATH"] = os.pathsep.join([str(environment.bin), environment.variables["PATH"], os.defpath])


def stop_group(shell):
    """Ends whatever the shell has started, and returns whether there was anything."""
    try:
        # torchrun's workers are in groups of their own, and it passes this signal on to them.
        os.killpg(shell.pid, signal.SIGTERM)
    except ProcessLookupError:
        return False
    shell.wait()
    return True


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)


def follow(commands, environment):
    """Returns the output of a shell's commands, which must all succeed and leave nothing running."""
    address = free_address()
    # A socket's path has at most 107 bytes, which pytest's folders can exceed.
    with tempfile.TemporaryDirectory() as sockets, tempfile.TemporaryFile("w+") as log:
        variables = environment.variables | {
            "DISTATTR_LISTEN": address,
            "DISTATTR_SERVER": f"http://{address}",
            "DISTATTR_ETCD_LISTEN": "127.0.0.1:0",
            "DISTATTR_SOCKET_DIR": sockets,
            "DISTATTR_PATIENCE": "60s",
            "GLOO_SOCKET_IFNAME": "lo",
            "CUDA_VISIBLE_DEVICES": "",
        }
        command = ["bash", "-euxo", "pipefail", "-c", commands]
        shell = subprocess.Popen(command, cwd=environment.folder, env=variables, stdout=log, start_new_session=True)
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                shell.wait(timeout=900)
        finally:
            left_running = stop_group(shell)
        log.seek(0)
        output = log.read()
    print(output)
    assert shell.returncode == 0
    assert not left_running
    return output


def check_losses(output):
    steps = re.findall(r"^step \d: loss (\S+), in one process (\S+)$", output, re.MULTILINE)
    losses = [float(loss) for loss, _ in steps]
    assert len(losses) == 5
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < losses[0] - 1
    assert losses == pytest.approx([float(expected) for _, expected in steps], abs=1e-3)


def train_with_search(page, environment):
    """Returns the output of the page's training script, with the page's Python block in place of its call."""
    (call,) = blocks(page, "python")
    script = environment.folder / "train.py"
    text, replaced = re.subn(r"^parallel = .*\n", call, script.read_text(), flags=re.MULTILINE)
    assert replaced == 1
    script.write_text(text)
    (command,) = re.findall(r"^torchrun .*$", page, re.MULTILINE)
    return follow(command, environment)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_tutorial(environment, root, wheel, head, origin):
    if origin == "git":
        environment.add_go()
    activate(environment)
    page = (root / "docs/tutorial.md").read_text()
    environment.variables["SOURCE"] = str(wheel) if origin == "wheel" else f"git+{root.as_uri()}"
    output = follow("".join(blocks(page, "sh")), environment)

    assert environment.package().parent == environment.packages
    assert environment.command() == environment.bin / "distattrd"
    assert environment.commit() == head

    check_losses(output)
    assert blocks(page, "yaml") == [(environment.folder / "plan.yaml").read_text()]
    assert "<title>" in (environment.folder / "search.html").read_text()
    (checked,) = re.findall(r"^rank 1 has .*$", output, re.MULTILINE)
    assert checked in page
    subprocess.run([sys.executable, "-m", "ruff", "check", "--no-cache", "--config", root / "ruff.toml", environment.folder], check=True)

    if origin == "wheel":
        check_losses(train_with_search(page, environment))
