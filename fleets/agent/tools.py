"""Running a GPU vendor's tool, which a broken driver can hold for ever."""

from __future__ import annotations

import fcntl
import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Sequence

from .polling import deadline_in, is_due
from .probe import die_with_parent

_RETRY_SECONDS = 0.02
_DYING_SECONDS = 1


class ToolFailed(Exception):
    """The message is for the user, and stays the same while the cause does."""

    def __init__(self, message: str, *, shows_gpus: bool) -> None:
        super().__init__(message)
        self.shows_gpus = shows_gpus  # Whether the tool could fail like this only on a host that has some.


class Reply(NamedTuple):
    status: int
    output: str
    errors: str


class ToolRunner(NamedTuple):
    state_dir: Path
    patience_seconds: float

    def run(self, argv: Sequence[str]) -> Reply:
        # The tool inherits the lock. So while one is stuck in the driver, where no signal ends it,
        # neither this agent nor a later one starts another.
        lock = os.open(self.state_dir, os.O_RDONLY)
        name = Path(argv[0]).name
        try:
            self._take(lock)
            return self._run_holding(lock, argv)
        except (TimeoutError, subprocess.TimeoutExpired):
            raise ToolFailed(f"{name} does not answer.", shows_gpus=True) from None
        except OSError as error:
            raise ToolFailed(f"{name} cannot be run: {error.strerror}.", shows_gpus=False) from None
        finally:
            os.close(lock)

    def _take(self, lock: int) -> None:
        give_up_at = deadline_in(self.patience_seconds)
        while not is_due(give_up_at):
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            time.sleep(_RETRY_SECONDS)
        raise TimeoutError

    def _run_holding(self, lock: int, argv: Sequence[str]) -> Reply:
        tool = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[lock],
            start_new_session=True,
            preexec_fn=die_with_parent,
        )
        try:
            output, errors = tool.communicate(timeout=self.patience_seconds)
        except subprocess.TimeoutExpired:
            os.killpg(tool.pid, signal.SIGKILL)
            tool.wait(_DYING_SECONDS)
            raise
        fcntl.flock(lock, fcntl.LOCK_UN)  # Even if it has left a helper running.
        return Reply(tool.returncode, output.decode(errors="replace"), errors.decode(errors="replace"))


def find_tool(name: str, usual_folder: str) -> str | None:
    """A command run over SSH gets no login profile, and so often not the vendor's folder in its PATH."""
    return shutil.which(name) or shutil.which(name, path=usual_folder)


def describe_failure(name: str, status: int, explanation: str) -> str:
    words = "".join(filter(str.isprintable, explanation)).strip()[:200]
    return f"{name} fails with status {status}" + (f": {words}" if words else ".")
