"""Running the host's disk tools, which need root. The agent cannot kill them: it can only stop waiting."""

from __future__ import annotations

import os
import subprocess

from ..environment import DEFAULT_PATH
from ..tools import Reply, describe_failure

_ENVIRONMENT = {"PATH": DEFAULT_PATH, "LC_ALL": "C"}
_PATIENCE_SECONDS = 300  # To format a large disk, replay its journal or flush it.


class VolumeError(Exception):
    """The message completes "Cannot mount the volume: ..."."""


def start(*argv: str) -> subprocess.Popen[bytes]:
    command = argv if os.geteuid() == 0 else ("sudo", "-n", *argv)
    try:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=_ENVIRONMENT,
            cwd="/",
        )
    except OSError as error:
        raise VolumeError(f"{command[0]} cannot be run: {error.strerror}") from None


def finish(tool: subprocess.Popen[bytes], name: str, *, fine: tuple[int, ...] = (0,)) -> Reply:
    try:
        output, errors = (
            text.decode(errors="replace") for text in tool.communicate(timeout=_PATIENCE_SECONDS)
        )
    except subprocess.TimeoutExpired:
        raise VolumeError(f"{name} has not finished in {_PATIENCE_SECONDS} s") from None
    if tool.returncode not in fine:
        raise VolumeError(describe_failure(name, tool.returncode, " ".join(errors.split())).rstrip("."))
    return Reply(tool.returncode, output, errors)


def run(*argv: str, fine: tuple[int, ...] = (0,)) -> Reply:
    """Raise `VolumeError` unless its status is `fine`."""
    return finish(start(*argv), argv[0], fine=fine)
