"""The ways out of a hold. A held run is `pending`, has no jobs and is never due, so no loop looks at it."""

from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta

from pydantic import ValidationError

from dstackd.core.changes import Changes
from dstackd.core.nudges import Task
from runs.job_specs import as_task
from runs.models import Run
from runs.statuses import RunReason, RunStatus
from runs.task_pass import TaskPass

BATCH_SIZE = 100  # Held runs in one transaction. Other work gets its turn between two of these.


def one_after_another(runs: Iterable[Run], now: datetime) -> Iterator[tuple[Run, datetime]]:
    """Each with a moment of its own to be released at. The queue would put those of one in any order."""
    return ((run, now + timedelta(microseconds=num)) for num, run in enumerate(runs))


def release(changes: Changes, run: Run, why: str, *, now: datetime) -> None:
    """Its place in the queue and its `retry` window count from now."""
    changes.record(f"Run released: {why}", run)
    changes.update(run, held_for="", hold_note="", resume_at=now)
    _take_next_step(changes, run, now)


def end_held(changes: Changes, run: Run, reason: RunReason, why: str = "", *, now: datetime) -> None:
    told = f"{reason}: {why}" if why else reason
    changes.transition(run, RunStatus.TERMINATING, why=told, reason=reason, hold_note=why)
    _take_next_step(changes, run, now)


def _take_next_step(changes: Changes, run: Run, now: datetime) -> None:
    """On the spot where that is cheap: ten thousand nudges would hold up every other run's."""
    if _has_one_job(run):
        TaskPass(changes, run, [], now).take()
    else:
        changes.update(run, due_at=now)
        changes.nudge(Task.PROCESS_RUN, run.id)


def _has_one_job(run: Run) -> bool:
    try:
        return not run.is_service and as_task(run.run_spec).node_count == 1
    except ValidationError:  # It fails in a pass of its own, and spares the rest of the batch.
        return False
