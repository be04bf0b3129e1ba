"""Runs the `dstack` script in a fork of an interpreter that has already imported the client's models.

Importing them is most of what a call costs. `run_forked` runs this file in the client's interpreter.
"""

import atexit
import gc
import json
import os
import pkgutil
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from importlib import import_module

_LIBRARIES = ("git", "paramiko", "questionary", "requests", "rich.markdown", "rich_argparse")
_MODEL_PACKAGES = ("dstack._internal.core.models", "dstack._internal.server.schemas")
# These look at the home folder or the terminal as they are imported, so each call must import its own.
_PERSONAL = ("dstack._internal.cli", "dstack._internal.core.services.repos")

_idle_parents = defaultdict(list)


def run_forked(python, command, *, env, cwd, timeout):
    """Like `subprocess.run`, with both streams in `stdout`. `command` starts with a Python script."""
    try:
        parent = _idle_parents[python].pop()
    except IndexError:
        parent = _start_parent(python)
    with tempfile.NamedTemporaryFile() as output:
        call = {"command": command, "env": env, "cwd": cwd, "output": output.name, "timeout": timeout}
        print(json.dumps(call, default=os.fspath), file=parent.stdin, flush=True)
        status = parent.stdout.readline()
        assert status, f"{python} ended with the status {parent.wait()}"
        _idle_parents[python].append(parent)
        if int(status) == -signal.SIGALRM:
            raise subprocess.TimeoutExpired(command, timeout, output.read())
        return subprocess.CompletedProcess(command, int(status), output.read())


def _start_parent(python):
    parent = subprocess.Popen(
        [python, "-I", __file__],  # Isolated, so that this folder's modules cannot shadow the client's.
        env={"PATH": os.environ["PATH"], "HOME": "/nonexistent"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    atexit.register(parent.communicate)
    return parent


def _import_models():
    gc.disable()
    for name in _LIBRARIES:
        import_module(name)
    for package in _MODEL_PACKAGES:
        for module in pkgutil.iter_modules(import_module(package).__path__, f"{package}."):
            import_module(module.name)
    assert not sys.modules.keys() & _PERSONAL
    gc.freeze()
    gc.enable()


def _fork_for_each_call():
    """Return the call in its child. The parent exits when its input ends."""
    for line in sys.stdin:
        if not (child := os.fork()):
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)


def _become(command, env, cwd, output, timeout):
    signal.alarm(timeout)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), 1)
    os.dup2(1, 2)
    os.chdir(cwd)
    os.environ.update(env)
    time.tzset()
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    _import_models()
    _become(**_fork_for_each_call())
