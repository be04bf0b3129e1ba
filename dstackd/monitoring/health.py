"""Whether the server's own parts work. No check raises."""

import socket
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.conf import settings
from django.db import Error
from django.utils import timezone

from dstackd.core.coordination import Unavailable, coordinator
from dstackd.core.queue_names import QUEUES
from dstackd.monitoring.lag import Loop, read_loops
from dstackd.monitoring.models import Presence

LAG_LIMIT = timedelta(minutes=1)
SLOW_LAG_LIMIT = timedelta(minutes=5)  # Work stays due during its call to a cloud or a host.
_FAST_LOOPS = ("process_runs", "process_submitted_jobs")


@dataclass(frozen=True)
class Check:
    name: str
    is_ok: bool
    detail: str


def check_parts() -> list[Check]:
    """The database, Redis, beat, and the workers of each queue."""
    database, alive = check_database()
    return [database, check_redis(), check_beat(alive), *(check_workers(alive, queue) for queue in QUEUES)]


def check_loops() -> list[Check]:
    """Each loop, by the name of its sweep."""
    now = timezone.now()
    try:
        return [_check_loop(loop, now) for loop in read_loops(now=now)]
    except Error:
        return [_unknown("Loops")]


def check_own_process(role: str) -> Check:
    """Whether a process of that role works on this host name. A worker must, on each of its queues."""
    host = socket.gethostname()
    name = f"{role.capitalize()} on {host}"
    _, alive = check_database()
    if alive is None:
        return _unknown(name)
    own = [process for process in alive if (process.role, process.host) == (role, host)]
    checks = [
        _check_processes(name, [process for process in own if process.queue == queue], role)
        for queue in sorted({process.queue for process in own} or {""})
    ]
    return min(checks, key=lambda check: check.is_ok)


def check_database() -> tuple[Check, list[Presence] | None]:
    """With the living processes, if it answers."""
    try:
        alive = list(Presence.objects.alive())
    except Error as error:
        return Check("Database", False, f"It does not answer: {_first_line(error)}"), None
    return Check("Database", True, "It answers."), alive


def check_redis() -> Check:
    if settings.REDIS_URL is None:
        return Check("Redis", True, "An embedded server needs none.")
    try:
        coordinator().ping()
    except (Unavailable, ValueError) as error:
        return Check("Redis", False, f"It does not answer: {_first_line(error)}")
    return Check("Redis", True, "It answers.")


def check_beat(alive: Iterable[Presence] | None) -> Check:
    """One that stands by is enough, as it takes over within seconds."""
    if alive is None:
        return _unknown("Beat")
    return _check_processes("Beat", [process for process in alive if process.role == "beat"], "beat")


def check_workers(alive: Iterable[Presence] | None, queue: str) -> Check:
    name = f"Workers of the {queue} queue"
    if alive is None:
        return _unknown(name)
    return _check_processes(name, [process for process in alive if process.queue == queue], "worker")


def _check_processes(name: str, processes: Sequence[Presence], role: str) -> Check:
    if not processes:
        return Check(name, False, f"None is running. Start `dstackd {'up' if settings.EMBEDDED else role}`.")
    working = [process.host for process in processes if not process.trouble]
    sentences = [f"{len(working)} running, on {', '.join(sorted(set(working)))}."] if working else []
    sentences += sorted({f"The one on {one.host} {one.trouble}." for one in processes if one.trouble})
    if backlog := sum(process.backlog for process in processes):
        sentences.append(f"Tasks waiting for a thread: {backlog}.")
    return Check(name, bool(working), " ".join(sentences))


def _check_loop(loop: Loop, now: datetime) -> Check:
    faults = []
    if not loop.is_enabled:
        faults.append("Its sweep is paused. Resume it on the admin's Schedule page.")
    elif loop.has_failed:
        faults.append("Its latest sweep failed: see the workers' logs.")
    elif loop.overdue_by > LAG_LIMIT:
        faults.append(f"Its sweep is {_brief(loop.overdue_by)} overdue.")
    facts = [f"Swept {_brief(now - loop.swept_at)} ago." if loop.swept_at else "Not swept yet."]
    if loop.lag:
        is_late = loop.lag > (LAG_LIMIT if loop.sweep in _FAST_LOOPS else SLOW_LAG_LIMIT)
        (faults if is_late else facts).append(f"Its oldest due work has waited {_brief(loop.lag)}.")
    return Check(loop.sweep, not faults, " ".join(faults + facts))


def _unknown(name: str) -> Check:
    return Check(name, False, "Unknown, as the database does not answer.")


def _brief(duration: timedelta) -> str:
    seconds = max(duration.total_seconds(), 0)
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} h"


def _first_line(error: Exception) -> str:
    return " ".join(str(error).partition("\n")[0].split())
