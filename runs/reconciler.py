"""The run loop: jobs follow their allocations, and a run follows its jobs."""

import logging
from datetime import datetime
from uuid import UUID

from django.db import InterfaceError, OperationalError
from django.db.models import Q, QuerySet

from dstackd.core.changes import Conflict, atomic_changes
from dstackd.core.nudges import Task
from dstackd.core.prepared import prepared
from fleets.models import Allocation
from runs.dependencies import tell_dependents
from runs.maintenance.drains import TO_REQUEUE, follow_drain
from runs.maintenance.suspects import judge_hosts
from runs.models import Job, Run
from runs.passes import NATURAL_ENDS
from runs.services.reconciler import ServicePass
from runs.statuses import JobStatus, RunReason, RunStatus
from runs.task_pass import TaskPass

MAX_ERRORS_IN_A_ROW = 3

logger = logging.getLogger(__name__)


@prepared
def due_run_ids(now: datetime) -> QuerySet[Run, UUID]:
    """Those whose time has come, and those whose host has reported something that they do not show yet."""
    unseen = (
        ~Q(ending="")
        | Q(started_at__isnull=False, job__status__in=[JobStatus.PROVISIONING, JobStatus.PULLING])
        | Q(pulling_at__isnull=False, job__status=JobStatus.PROVISIONING)
    )
    reported = Allocation.objects.filter(unseen | TO_REQUEUE, released_at=None).values_list(
        "owner_id", flat=True
    )
    return Run.objects.filter(due_at__lte=now).values_list("id", flat=True).union(reported)


def reconcile_run(run_id: UUID, *, now: datetime) -> None:
    """Take every step that the run can take now. Safe to call late, twice or for nothing."""
    try:
        for run in _runs_with_work(run_id):
            jobs = _current_jobs(run_id)
            for job in jobs:
                job.run = run
            with atomic_changes() as changes:
                if run.finished_at is not None:
                    tell_dependents(changes, run, now=now)
                elif run.held_for and run.status == RunStatus.PENDING:  # As after an update in place.
                    changes.update(run, due_at=None)
                elif hasattr(run, "service"):
                    ServicePass(changes, run, jobs, now, run.service).take()
                elif not follow_drain(changes, jobs, now=now):
                    TaskPass(changes, run, jobs, now).take()
            judge_hosts(jobs, now=now)
    except (Conflict, OperationalError, InterfaceError):
        raise
    except Exception:
        logger.exception("Run %s cannot be processed", run_id)
        _count_error(run_id, now)


@prepared
def _runs_with_work(run_id: UUID) -> QuerySet[Run]:
    return Run.objects.filter(Q(finished_at=None) | Q(is_awaited=True), id=run_id).select_related("service")


@prepared
def _current_jobs(run_id: UUID) -> QuerySet[Job]:
    unread = ("demand", "placement", "allocation__encrypted_workload")
    return Job.objects.current().filter(run=run_id).select_related("allocation").defer(*unread)


def _count_error(run_id: UUID, now: datetime) -> None:
    """An error that does not pass ends the run. Ending it reads no spec, so that is likely to work."""
    with atomic_changes() as changes:
        for run in Run.objects.unfinished().filter(id=run_id).locked():
            changes.update(run, error_count=min(run.error_count + 1, MAX_ERRORS_IN_A_ROW), due_at=now)
            if run.error_count == MAX_ERRORS_IN_A_ROW and run.reason in ("", *NATURAL_ENDS):
                reason = RunReason.SERVER_ERROR
                changes.transition(run, RunStatus.TERMINATING, why=reason, reason=reason)
                changes.nudge(Task.PROCESS_RUN, run_id)
