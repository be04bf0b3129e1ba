"""The run loop: jobs follow their allocations, and a run follows its jobs."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from uuid import UUID

from django.db import InterfaceError, OperationalError
from django.db.models import Q

from dstackd.core.changes import Changes, Conflict, atomic_changes
from dstackd.core.nudges import Task
from fleets.allocations import desire, release
from fleets.models import Allocation
from fleets.specs.profile import StopCriteria
from fleets.statuses import Desired, Ending
from fleets.volumes.claims import release_volumes
from runs.decisions.endings import decide_job_reason
from runs.decisions.retry import decide_outcome, decide_retry_count, pause_before
from runs.decisions.run_status import UNDER_WAY, JobFacts, Outcome, decide_run_status
from runs.jobs import submit_jobs, terminate_job
from runs.launches import LAUNCH_CHECK_INTERVAL, follow_launches, stop_awaiting
from runs.limits import inactive_at, is_overdue, next_check_at, why_underused
from runs.models import Job, Run
from runs.placements import with_ports
from runs.statuses import JOB_PROGRESS, RUN_PROGRESS, JobReason, JobStatus, RunReason, RunStatus

MAX_ERRORS_IN_A_ROW = 3
OUTAGE = timedelta(minutes=1)  # A pass that comes this late shows that the server was down.
# After these, a scheduled run waits for its next trigger.
_NATURAL_ENDS = (RunReason.ALL_JOBS_DONE, RunReason.JOB_FAILED, RunReason.RETRY_LIMIT_EXCEEDED)

logger = logging.getLogger(__name__)


def due_run_ids(now: datetime) -> set[UUID]:
    """Those whose time has come, and those whose host has reported something that they do not show yet."""
    unseen = (
        ~Q(ending="")
        | Q(started_at__isnull=False, job__status__in=[JobStatus.PROVISIONING, JobStatus.PULLING])
        | Q(pulling_at__isnull=False, job__status=JobStatus.PROVISIONING)
    )
    reported = Allocation.objects.filter(unseen, released_at=None).values_list("owner_id", flat=True)
    return set(Run.objects.filter(due_at__lte=now).values_list("id", flat=True).union(reported))


def reconcile_run(run_id: UUID, *, now: datetime) -> None:
    """Take every step that the run can take now. Safe to call late, twice or for nothing."""
    try:
        for run in Run.objects.unfinished().filter(id=run_id):
            unread = ("demand", "placement", "allocation__encrypted_workload")
            jobs = list(run.jobs.current().select_related("allocation").defer(*unread))
            with atomic_changes() as changes:
                _Pass(changes, run, jobs, now).take()
    except (Conflict, OperationalError, InterfaceError):
        raise
    except Exception:
        logger.exception("Run %s cannot be processed", run_id)
        _count_error(run_id, now)


def _count_error(run_id: UUID, now: datetime) -> None:
    """An error that does not pass ends the run. Ending it reads no spec, so that is likely to work."""
    with atomic_changes() as changes:
        for run in Run.objects.unfinished().filter(id=run_id).locked():
            changes.update(run, error_count=min(run.error_count + 1, MAX_ERRORS_IN_A_ROW), due_at=now)
            if run.error_count == MAX_ERRORS_IN_A_ROW and run.reason in ("", *_NATURAL_ENDS):
                reason = RunReason.SERVER_ERROR
                changes.transition(run, RunStatus.TERMINATING, why=reason, reason=reason)
                changes.nudge(Task.PROCESS_RUN, run_id)


@dataclass
class _Pass:
    changes: Changes
    run: Run
    jobs: list[Job]
    now: datetime

    def take(self) -> None:
        # Starts and ends count apart, so that a job too quick to be seen running still shows every step.
        if self._follow_launches():
            return
        self._follow_starts()
        self._follow_jobs()
        self._follow_ends()
        self._enforce_limits()
        self._follow_jobs()
        self._start_late_jobs()
        self._stop_jobs()
        self._finish_jobs()
        if all(job.is_finished for job in self.jobs):
            self._finish_or_resume()
        self._follow_deployment()
        self.changes.update(self.run, due_at=self._next_due_at(), processed_at=self.now, error_count=0)

    def _jobs_in(self, *statuses: JobStatus) -> list[Job]:
        return [job for job in self.jobs if job.status in statuses]

    def _follow_launches(self) -> bool:
        """Say whether the jobs have just got their allocations, which are not stored until the pass ends."""
        awaiting = [job for job in self._jobs_in(*JOB_PROGRESS) if job.awaited_id]
        if not awaiting or self.run.status not in RUN_PROGRESS:
            return False
        follow_launches(self.changes, awaiting, now=self.now)
        return awaiting[0].allocation_id is not None

    def _follow_starts(self) -> None:
        for job in self._jobs_in(JobStatus.PROVISIONING, JobStatus.PULLING):
            if (allocation := job.allocation) is None:  # Its instance is still starting.
                continue
            if job.status == JobStatus.PROVISIONING and (allocation.pulling_at or allocation.started_at):
                self.changes.transition(job, JobStatus.PULLING)
            if allocation.started_at:
                self.changes.transition(job, JobStatus.RUNNING, started_at=allocation.started_at)
            if allocation.ports:
                self.changes.update(job, placement=with_ports(job.placement, allocation.ports))

    def _follow_ends(self) -> None:
        for job in self._jobs_in(*JOB_PROGRESS):
            if (allocation := job.allocation) and allocation.ending:
                reason = decide_job_reason(
                    Ending(allocation.ending), allocation.exit_status, on_spot=job.on_spot
                )
                terminate_job(self.changes, job, reason, allocation.message)

    def _enforce_limits(self) -> None:
        for job in self._limited_jobs():
            if why := why_underused(job, self.now):
                terminate_job(self.changes, job, JobReason.UNDERUSED, why)
            elif self._is_inactive(job):
                terminate_job(self.changes, job, JobReason.INACTIVE)
            elif job.allocation and is_overdue(job, self.now):
                # The host enforces this too. The reason waits for its word: after an outage, that may
                # well be that the job ended in time.
                desire(self.changes, [job.allocation], Desired.STOP)

    def _is_inactive(self, job: Job) -> bool:
        deadline = inactive_at(job, self.run)
        if deadline is None or deadline > self.now:
            return False
        if self.run.due_at and self.now - self.run.due_at > OUTAGE:  # Nobody could have attached.
            self.changes.update(job, attached_until=self.now)
            return False
        return True

    def _start_late_jobs(self) -> None:
        allocations = [job.allocation for job in self.jobs if job.allocation]
        held = [allocation for allocation in allocations if allocation.desired == Desired.HOLD]
        if self.run.status in RUN_PROGRESS and all(
            allocation.started_at for allocation in allocations if allocation.desired != Desired.HOLD
        ):
            desire(self.changes, held, Desired.RUN)

    def _limited_jobs(self) -> list[Job]:
        return self._jobs_in(JobStatus.RUNNING) if self.run.status in RUN_PROGRESS else []

    def _follow_jobs(self) -> None:
        run = self.run
        if run.status not in RUN_PROGRESS:
            return
        facts = [JobFacts(self._outcome(job), job.job_num, job.replica_num) for job in self.jobs]
        by_master = (
            len(self.jobs) > 1 and run.run_spec.merged_profile.stop_criteria is StopCriteria.MASTER_DONE
        )
        verdict = decide_run_status(facts, ends_with_master=by_master)
        if verdict.status is RunStatus.PENDING:
            self._wait_to_retry(next(job for job in self.jobs if self._outcome(job) is Outcome.TO_RETRY))
        elif verdict.status != run.status:
            self.changes.transition(
                run, verdict.status, why=verdict.reason or "", reason=verdict.reason or ""
            )

    def _outcome(self, job: Job) -> Outcome:
        if job.status in UNDER_WAY:
            return UNDER_WAY[JobStatus(job.status)]
        window_from = job.next_window_from(self.now)
        return decide_outcome(
            JobReason(job.reason), job.job_spec.retry, window_from=window_from, now=self.now
        )

    def _wait_to_retry(self, failed: Job) -> None:
        ran_for = self.now - (failed.started_at or self.now) if failed.allocation_id else None
        count = decide_retry_count(self.run.retry_count, JobReason(failed.reason), ran_for=ran_for)
        self._wait(self.now + pause_before(count), why=f"retry {count}", retry_count=count)

    def _wait(self, until: datetime, *, why: str, retry_count: int) -> None:
        why = f"{why} at {until:%Y-%m-%d %H:%M:%S} UTC"
        fields = {"resume_at": until, "retry_count": retry_count, "reason": "", "fleet_id": None}
        self.changes.transition(self.run, RunStatus.PENDING, why=why, **fields)

    def _stop_jobs(self) -> None:
        if self.run.status in RUN_PROGRESS:
            return
        reason = RunReason(self.run.reason).job_reason if self.run.reason else JobReason.TERMINATED_BY_SERVER
        for job in self.jobs:
            overrides_stop = (
                reason is JobReason.ABORTED_BY_USER and job.reason == JobReason.TERMINATED_BY_USER
            )
            if job.status in JOB_PROGRESS or (overrides_stop and not job.is_finished):
                terminate_job(self.changes, job, reason)

    def _finish_jobs(self) -> None:
        """A job is final only once its workload is gone, its last byte stored, its volumes detached."""
        running, ended = [], []
        terminating = self._jobs_in(JobStatus.TERMINATING)
        stop_awaiting(self.changes, terminating, now=self.now)
        detaching_ids = self._detach_volumes(terminating)
        for job in terminating:
            allocation = job.allocation
            if allocation and not allocation.ending:
                running.append(allocation)
                continue
            if job.allocation_id in detaching_ids:
                continue
            exit_status = allocation.exit_status if allocation else None
            self.changes.transition(
                job, JobReason(job.reason).final_status, finished_at=self.now, exit_status=exit_status
            )
            ended += [allocation] if allocation else []
        release(self.changes, ended, now=self.now)
        desire(
            self.changes,
            running,
            Desired.KILL if self.run.reason == RunReason.ABORTED_BY_USER else Desired.STOP,
        )

    def _detach_volumes(self, jobs: Sequence[Job]) -> set[UUID]:
        """Return the allocations whose volumes are not detached yet."""
        ended = [
            job.allocation for job in jobs if job.has_volumes and job.allocation and job.allocation.ending
        ]
        if not ended:
            return set()
        seconds = 0 if self.run.reason == RunReason.ABORTED_BY_USER else jobs[0].job_spec.stop_duration
        force_at = None if seconds is None else self.now + timedelta(seconds=seconds)
        return release_volumes(self.changes, ended, force_at=force_at, now=self.now)

    def _finish_or_resume(self) -> None:
        run = self.run
        if run.status == RunStatus.TERMINATING:
            schedule = run.run_spec.merged_profile.schedule if run.reason in _NATURAL_ENDS else None
            if schedule and (trigger := schedule.next_after(self.now)):
                self._wait(trigger, why=f"{run.reason}; next trigger", retry_count=0)
            else:
                self.changes.transition(
                    run, RunReason(run.reason).final_status, finished_at=self.now, resume_at=None
                )
        elif run.resume_at is not None and run.resume_at <= self.now:
            is_retry = run.retry_count > 0
            if not is_retry:
                self.changes.update(run, triggered_at=run.resume_at)
            self.changes.transition(run, RunStatus.SUBMITTED, resume_at=None)
            self.jobs = submit_jobs(self.changes, run, self.jobs, is_retry=is_retry, now=self.now)

    def _follow_deployment(self) -> None:
        """An update in place leaves a task's jobs as they are, so they just take its number."""
        for job in self._jobs_in(*JOB_PROGRESS):
            if job.deployment_num != self.run.deployment_num:
                self.changes.update(job, deployment_num=self.run.deployment_num)

    def _next_due_at(self) -> datetime | None:
        """Only clocks need a due time. Hosts' reports and the scheduler announce themselves."""
        if self.run.status == RunStatus.PENDING and all(job.is_finished for job in self.jobs):
            return self.run.resume_at
        if any(job.awaited_id for job in self.jobs):
            return self.now + LAUNCH_CHECK_INTERVAL
        checks = (next_check_at(job, self.run, self.now) for job in self._limited_jobs())
        return min(filter(None, checks), default=None)
