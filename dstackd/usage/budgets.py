"""Tells of budgets that run low or out, and stops the cloud work of those that ask for it."""

from contextlib import suppress
from datetime import date, datetime
from itertools import groupby

from django.db.models import Q

from dstackd.core.changes import Changes, Conflict, atomic_changes
from dstackd.core.loops import ATTEMPTS
from dstackd.core.models import Allowance
from dstackd.core.nudges import Task
from dstackd.core.specs.sharing import month_of
from fleets.decisions.terminations import Termination
from fleets.instances import begin_termination
from fleets.models import FleetKind, Instance
from fleets.models.machines import InstanceQuerySet
from fleets.statuses import InstanceStatus
from runs.jobs import terminate_job
from runs.models import Job
from runs.statuses import JOB_PROGRESS, RUN_PROGRESS, JobReason, RunReason, RunStatus


def enforce_budgets(*, now: datetime) -> None:
    """Safe to call late, twice or for nothing."""
    for allowance in Allowance.objects.budgeted():
        if _alarms(allowance, now) != (allowance.warned_in, allowance.exhausted_in) or _stops(allowance, now):
            for _ in range(ATTEMPTS):  # After those, the next sweep tries again.
                with suppress(Conflict):
                    _enforce(allowance.id, now)
                    break


def _enforce(allowance_id: int, now: datetime) -> None:
    """Under the row's lock, so that nothing is stopped for a budget that has just been raised."""
    with atomic_changes() as changes:
        for allowance in Allowance.objects.budgeted().filter(id=allowance_id).select_for_update(of=["self"]):
            _tell(changes, allowance, now)
            if _stops(allowance, now):
                why = f"The monthly budget of {allowance}, ${allowance.monthly_budget:,.2f}, is spent."
                _stop_runs(changes, allowance, why, now)
                if allowance.user_id is None:
                    _terminate_spare_instances(changes, allowance, why, now)


def _alarms(allowance: Allowance, now: datetime) -> tuple[date | None, date | None]:
    """`warned_in` and `exhausted_in` as they should be. A new month or a larger budget arms them again."""
    warned_in, exhausted_in = (
        month_of(now) if allowance.has_spent(percent, now) else None
        for percent in (allowance.warn_at_percent, 100)
    )
    return warned_in, exhausted_in


def _stops(allowance: Allowance, now: datetime) -> bool:
    return allowance.stops_at_budget and allowance.has_spent(100, now)


def _tell(changes: Changes, allowance: Allowance, now: datetime) -> None:
    warned_in, exhausted_in = _alarms(allowance, now)
    spent = f"{allowance} has spent ${allowance.spent_in_month(now):,.2f} of ${allowance.monthly_budget:,.2f}"
    if warned_in not in (None, allowance.warned_in):
        changes.record(f"Budget warning at {allowance.warn_at_percent}%: {spent}", *allowance.subjects)
    if exhausted_in not in (None, allowance.exhausted_in):
        changes.record(f"Budget reached: {spent}", *allowance.subjects)
    allowance.warned_in, allowance.exhausted_in = warned_in, exhausted_in
    allowance.save(update_fields=["warned_in", "exhausted_in"])


def _stop_runs(changes: Changes, allowance: Allowance, why: str, now: datetime) -> None:
    """As a failure, not as a user's stop: a scheduled run keeps its schedule."""
    live = Job.objects.filter(
        run__project=allowance.project_id, run__finished_at=None, run__status__in=RUN_PROGRESS
    ).filter(status__in=JOB_PROGRESS, superseded=False)
    if allowance.user_id is not None:
        live = live.filter(run__user=allowance.user_id)
    rented = _rented().values("id")
    # One that has just ended by itself keeps its own outcome.
    paying = live.filter(Q(allocation__instance__in=rented, allocation__ending="") | Q(awaited__in=rented))
    jobs = live.filter(run__in=paying.values("run_id")).select_related("run")
    jobs = jobs.defer("demand", "placement", "spec", "run__spec").order_by("run_id", "replica_num", "job_num")
    for run, of_run in groupby(jobs, lambda job: job.run):
        for job in of_run:
            terminate_job(changes, job, JobReason.TERMINATED_BY_SERVER, why)
        changes.transition(run, RunStatus.TERMINATING, why=why, reason=RunReason.JOB_FAILED, due_at=now)
        changes.nudge(Task.PROCESS_RUN, run.id)


def _terminate_spare_instances(changes: Changes, allowance: Allowance, why: str, now: datetime) -> None:
    """Also below `nodes.min`. One whose run is stopping goes at a later sweep."""
    spare = _rented().filter(project=allowance.project_id, held_for=None).exclude(status=InstanceStatus.BUSY)
    for instance in spare.locked():
        begin_termination(changes, instance, Termination.OVER_BUDGET, why, now=now)


def _rented() -> InstanceQuerySet:
    """Stopping saves nothing on one's own hosts, nor on a backend without prices."""
    return Instance.objects.in_service().filter(fleet__kind=FleetKind.CLOUD, offer_data__price__gt=0)
