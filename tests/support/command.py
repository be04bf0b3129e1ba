"""Runs `dstackd` to its end."""

import subprocess
from functools import partial
from tempfile import NamedTemporaryFile

from tests.support.deployments import DSTACKD, kill_processes_of, server_environment
from tests.support.forks import run_forked

_text_file = partial(NamedTemporaryFile, "r", errors="surrogateescape")


def run_dstackd(folder, *arguments, program=DSTACKD, variables=None, **settings):
    """It works in `folder`, and keeps its data in `folder / "data"` unless told otherwise."""
    environment = server_environment(folder, **{"data_dir": folder / "data"} | settings) | (variables or {})
    try:
        return run_to_end([program, *arguments], env=environment, cwd=folder)
    finally:
        kill_processes_of(folder / "data")


def run_to_end(command, **place):
    """Return a `CompletedProcess` with text. The jobs that it started run on."""
    if command[0] != DSTACKD:
        text = {"capture_output": True, "text": True, "errors": "surrogateescape"}
        return subprocess.run(command, stdin=subprocess.DEVNULL, timeout=120, **text, **place)
    with _text_file() as stdout, _text_file() as stderr:
        status = run_forked(command, stdout=stdout.name, stderr=stderr.name, timeout=120, **place)
        return subprocess.CompletedProcess(command, status, stdout.read(), stderr.read())


def up_and_exit(folder, *files, **options):
    return run_dstackd(folder, "up", "--port", "0", "--exit", *files, **options)


def only_line(process):
    """Return the message of a command that failed, having checked that it says nothing else."""
    assert process.returncode == 1, process.stderr
    assert len(process.stderr.splitlines()) == 1, process.stderr
    assert process.stderr.startswith("dstackd: ")
    return process.stderr.removeprefix("dstackd: ").strip()
