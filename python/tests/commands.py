"""The command, run against the tests' server."""

import os
import subprocess


def start(*args):
    return subprocess.Popen([os.environ["DISTATTRD"], *args], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(process):
    """Returns a command's output, or raises RuntimeError with it."""
    try:
        output, _ = process.communicate(timeout=100)
    finally:
        process.kill()
    if process.returncode:
        raise RuntimeError(output)
    return output


def distattrd(*args):
    return finish(start(*args))
