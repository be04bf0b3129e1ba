"""Finding and killing the processes of a workload whose supervisor has died.

Nothing ties them to it any more: they may have left its session and emptied their environment. So each
carries a random mark as its limit on file locks, which children inherit and Linux has ignored since 2.4.
"""

from __future__ import annotations

import ctypes
import os
import re
import resource
import signal
from contextlib import suppress
from pathlib import Path

from .procfs import Process, descendants, list_processes, read_process

_RLIMIT_LOCKS = 10
_LOCKS_LINE = re.compile(rb"^Max file locks +(\d+)", re.MULTILINE)
_SYS_PIDFD_SEND_SIGNAL = 424  # On x86 and Arm alike.
_libc = ctypes.CDLL(None)


def mark_future_children() -> int:
    """Put a new mark on this process, and return it."""
    mark = int.from_bytes(os.urandom(7), "big") | 1 << 56
    with suppress(ValueError):  # A host that caps this limit still runs jobs, only unmarked.
        resource.setrlimit(_RLIMIT_LOCKS, (mark, resource.getrlimit(_RLIMIT_LOCKS)[1]))
    return mark


def kill_survivors(mark: int) -> int:
    """Kill the processes with this mark and their descendants. Return how many were still alive."""
    processes = list_processes()
    marked = [process for process in processes if _read_mark(process.pid) == mark]
    family = {*marked, *descendants((process.pid for process in marked), processes)}
    survivors = [process for process in family if not process.is_dead]
    for process in survivors:
        with suppress(OSError):
            _kill(process)
    return len(survivors)


def _read_mark(pid: int) -> int | None:
    try:
        match = _LOCKS_LINE.search(Path(f"/proc/{pid}/limits").read_bytes())
    except OSError:
        return None
    return int(match[1]) if match else None


def _kill(process: Process) -> None:
    # The descriptor stays with one process, so the pid cannot change hands between check and signal.
    fd = os.open(f"/proc/{process.pid}", os.O_RDONLY | os.O_DIRECTORY)
    try:
        if _holds_its_pid(process):
            failed = _libc.syscall(_SYS_PIDFD_SEND_SIGNAL, fd, signal.SIGKILL, None, 0)
            if failed and _holds_its_pid(process):  # The call is missing before Linux 5.1.
                os.kill(process.pid, signal.SIGKILL)
    finally:
        os.close(fd)


def _holds_its_pid(process: Process) -> bool:
    current = read_process(process.pid)
    return current is not None and current.start_ticks == process.start_ticks
