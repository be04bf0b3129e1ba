"""A parameter sweep's pass: it gives its runs their turns, or stops them, and ends with the last of them."""

from datetime import datetime
from uuid import UUID

from django.db.models import QuerySet

from dstackd.core.changes import Changes, atomic_changes
from dstackd.core.nudges import Task
from dstackd.core.prepared import prepared
from runs.actions import stop_run
from runs.decisions.dependencies import HeldFor
from runs.holds import BATCH_SIZE, end_held, one_after_another, release
from runs.models import ParameterSweep, Run
from runs.models.runs import RunQuerySet
from runs.statuses import RunReason, RunStatus


@prepared
def due_parameter_sweep_ids(now: datetime) -> QuerySet[ParameterSweep, UUID]:
    return ParameterSweep.objects.filter(due_at__lte=now).values_list("id", flat=True)


def reconcile_parameter_sweep(sweep_id: UUID, *, now: datetime) -> None:
    """Safe to call late, twice or for nothing. The row's lock keeps two passes from exceeding the cap."""
    with atomic_changes() as changes:
        for sweep in ParameterSweep.objects.filter(id=sweep_id).select_for_update(no_key=True):
            left = Run.objects.unfinished().filter(parameter_sweep=sweep)
            has_more = (_stop if sweep.reason else _give_turns)(changes, sweep, left, now)
            if has_more:
                changes.nudge(Task.PROCESS_PARAMETER_SWEEP, sweep.id)
            elif sweep.finished_at is None and not left.exists():
                _finish(changes, sweep, now)
            sweep.due_at = now if has_more else None
            sweep.save()


def _give_turns(changes: Changes, sweep: ParameterSweep, left: RunQuerySet, now: datetime) -> bool:
    """Say whether more may start."""
    free = max(sweep.max_running - left.filter(held_for="").count(), 0)
    waiting = left.filter(held_for=HeldFor.TURN, status=RunStatus.PENDING).select_related("project")
    runs = list(waiting.order_by("member_num")[: min(free, BATCH_SIZE)])
    for run, moment in one_after_another(runs, now):
        release(changes, run, f"it is its turn in parameter sweep '{sweep}'", now=moment)
    return len(runs) == BATCH_SIZE


def _stop(changes: Changes, sweep: ParameterSweep, left: RunQuerySet, now: datetime) -> bool:
    """Those that have started come first. Say whether to look again: some of these end on the spot."""
    reason = RunReason(sweep.reason)
    unasked = left.exclude(reason__in=[reason, RunReason.ABORTED_BY_USER])
    runs = list(unasked.order_by("held_for", "member_num")[:BATCH_SIZE])
    for run in runs:
        if run.held_for:
            end_held(changes, run, reason, now=now)
        else:
            stop_run(changes, run, reason, now=now)
    return bool(runs)


def _finish(changes: Changes, sweep: ParameterSweep, now: datetime) -> None:
    if sweep.reason:
        sweep.status = RunStatus.TERMINATED
    else:
        sweep.status = (
            RunStatus.FAILED if sweep.runs.exclude(status=RunStatus.DONE).exists() else RunStatus.DONE
        )
    sweep.finished_at = now
    changes.record(f"Parameter sweep '{sweep}' finished with the status {sweep.status}", sweep.project)
