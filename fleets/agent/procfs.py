"""The host's processes, as /proc shows them."""

from __future__ import annotations

import ctypes
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Iterable, NamedTuple


class Process(NamedTuple):
    pid: int
    parent: int
    group: int
    start_ticks: int  # Tells it from a later process with the same pid.
    is_dead: bool


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def read_process(pid: int) -> Process | None:
    try:
        fields = _read_stat(pid)
    except OSError:
        return None
    state, parent, group, threads, start_ticks = (fields[index] for index in (0, 1, 2, 17, 19))
    # A process whose first thread has ended shows as a zombie while the others run.
    is_dead = state in b"ZX" and int(threads) <= 1
    return Process(pid, int(parent), int(group), int(start_ticks), is_dead)


def cpu_ticks(pid: int) -> tuple[int, int]:
    """Its own, and those of the children that it has reaped."""
    try:
        user, system, children_user, children_system = map(int, _read_stat(pid)[11:15])
    except OSError:
        return 0, 0
    return user + system, children_user + children_system


def retitle(title: bytes) -> None:
    """Replace this process's name and its whole command line, as far as the kernel tells where that is."""
    with suppress(OSError, ValueError):
        Path("/proc/self/comm").write_bytes(title)
        start, end = map(int, _read_stat("self")[45:47])
        if start and end - start > len(title):  # Python has its own copy of the arguments.
            ctypes.memmove(start, title.ljust(end - start, b"\0"), end - start)


def list_processes() -> list[Process]:
    processes = (read_process(int(path.name)) for path in Path("/proc").iterdir() if path.name.isdigit())
    return [process for process in processes if process]


def descendants(pids: Iterable[int], processes: Iterable[Process]) -> list[Process]:
    children = defaultdict(list)
    for process in processes:
        children[process.parent].append(process)
    found = []
    parents = list(pids)
    while parents:
        for child in children.pop(parents.pop(), []):
            found.append(child)
            parents.append(child.pid)
    return found


def _read_stat(process: int | str) -> list[bytes]:
    """The fields after its name, which may hold any character."""
    return Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()
