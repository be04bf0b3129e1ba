"""Forking a process that outlives the agent."""

from __future__ import annotations

import errno
import gc
import os
from contextlib import suppress
from pathlib import Path
from typing import Callable, Collection


def run_detached(task: Callable[[], None], *, keep_fds: Collection[int] = ()) -> None:
    """Run `task` in a new session, in a process that is no descendant of the caller."""
    pid = os.fork()
    if pid == 0:
        status = 1
        try:
            _leave_parent(keep_fds)
            if os.fork() == 0:
                task()
            status = 0
        finally:
            os._exit(status)  # Whatever happened, this copy must not go on as a second agent.
    if os.waitpid(pid, 0)[1] != 0:
        raise OSError(errno.EAGAIN, "The host could not fork a process")


def _leave_parent(keep_fds: Collection[int]) -> None:
    os.setsid()
    gc.freeze()  # Collecting the parent's objects would copy its pages, and close descriptors now reused.
    null = os.open(os.devnull, os.O_RDWR)
    for fd in [int(path.name) for path in Path("/proc/self/fd").iterdir()]:
        if fd <= 2:
            os.dup2(null, fd)
        elif fd not in keep_fds:
            with suppress(OSError):  # The listing names its own descriptor, which is closed by now.
                os.close(fd)
