"""Measuring what running workloads use."""

from __future__ import annotations

import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Mapping, NamedTuple, Sequence

from .docker.usage import container_usage
from .folder import WorkloadFolder
from .gpus import gpu_usage
from .procfs import Process, cpu_ticks, descendants, list_processes
from .protocol import GpuUsage, Sample
from .tools import ToolRunner

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_SIZE_LINE = re.compile(rb"^(\w+):\s+(\d+) kB", re.MULTILINE)
_UNKNOWN: GpuUsage = {"busy_percent": None, "memory_bytes": None}


class Reading(NamedTuple):
    """Times are in seconds since the boot."""

    started_at: float
    taken_at: float
    cpu_seconds: float
    memory_bytes: int
    working_set_bytes: int
    gpus: list[GpuUsage]


def take_readings(
    folders: Sequence[WorkloadFolder], runner: ToolRunner, gpu_vendor: str | None
) -> dict[str, Reading]:
    """By allocation id, leaving out what cannot be measured now."""
    claims = {folder.allocation_id: claim for folder in folders if (claim := folder.read_claim())}
    gpus = gpu_usage(runner, gpu_vendor) if any(claim.gpus for claim in claims.values()) else {}
    processes = list_processes()
    start_ticks = {process.pid: process.start_ticks for process in processes}
    readings = {}
    for allocation_id, claim in claims.items():
        pid = claim.supervisor_pid
        if pid not in start_ticks:
            continue
        usage = container_usage(allocation_id) if claim.in_container else _tree_usage(pid, processes)
        if usage:
            now = time.clock_gettime(time.CLOCK_BOOTTIME)
            own_gpus = [gpus.get(position, _UNKNOWN) for position in claim.gpus]
            readings[allocation_id] = Reading(start_ticks[pid] / _TICKS_PER_SECOND, now, *usage, own_gpus)
    return readings


def to_sample(allocation_id: str, reading: Reading, previous: Reading | None) -> Sample:
    """With no reading before it, the CPU's share is the average since the start."""
    since, spent = (previous.taken_at, previous.cpu_seconds) if previous else (reading.started_at, 0.0)
    elapsed = max(reading.taken_at - since, 1 / _TICKS_PER_SECOND)
    return {
        "id": allocation_id,
        # The time of a child is lost at its end if its parent ignores SIGCHLD.
        "cpu_percent": max(round(100 * (reading.cpu_seconds - spent) / elapsed), 0),
        "memory_bytes": reading.memory_bytes,
        "working_set_bytes": reading.working_set_bytes,
        "gpus": reading.gpus,
    }


def _tree_usage(supervisor_pid: int, processes: Sequence[Process]) -> tuple[float, int, int]:
    pids = [process.pid for process in descendants([supervisor_pid], processes)]
    memories = [_memory(pid) for pid in pids]
    # The supervisor's own time is not the job's, but that of the orphans it has reaped is.
    ticks = cpu_ticks(supervisor_pid)[1] + sum(sum(cpu_ticks(pid)) for pid in pids)
    return ticks / _TICKS_PER_SECOND, sum(each[0] for each in memories), sum(each[1] for each in memories)


def _memory(pid: int) -> tuple[int, int]:
    """All that it has in memory, and the part that no file backs."""
    # Proportional sizes, or the pages that a forked data loader shares would count once for each worker.
    if sizes := _read_sizes(pid, "smaps_rollup"):
        return sizes[b"Pss"], sizes[b"Pss"] - sizes.get(b"Pss_File", 0)
    sizes = _read_sizes(pid, "status")  # The other is closed to us after sudo, and missing before Linux 4.14.
    return sizes.get(b"VmRSS", 0), sizes.get(b"VmRSS", 0) - sizes.get(b"RssFile", 0)


def _read_sizes(pid: int, name: str) -> Mapping[bytes, int]:
    with suppress(OSError):
        text = Path(f"/proc/{pid}/{name}").read_bytes()
        return {key: int(kib) * 1024 for key, kib in _SIZE_LINE.findall(text)}
    return {}
