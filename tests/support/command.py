"""Runs `dstackd` to its end."""

import subprocess

from tests.support.deployments import DSTACKD, kill_processes_of, server_environment


def run_dstackd(folder, *arguments, program=DSTACKD, variables=None, **settings):
    """It works in `folder`, and keeps its data in `folder / "data"` unless told otherwise."""
    environment = server_environment(folder, **{"data_dir": folder / "data"} | settings) | (variables or {})
    try:
        return subprocess.run(
            [program, *arguments],
            env=environment,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="surrogateescape",
            timeout=90,
        )
    finally:
        kill_processes_of(folder / "data")


def up_and_exit(folder, *files, **options):
    return run_dstackd(folder, "up", "--port", "0", "--exit", *files, **options)


def only_line(process):
    """Return the message of a command that failed, having checked that it says nothing else."""
    assert process.returncode == 1, process.stderr
    assert len(process.stderr.splitlines()) == 1, process.stderr
    assert process.stderr.startswith("dstackd: ")
    return process.stderr.removeprefix("dstackd: ").strip()
