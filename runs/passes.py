"""The steps that a pass over any run takes: jobs follow their allocations, and are stopped and finished."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from uuid import UUID

from dstackd.core.changes import Changes
from dstackd.core.loops import OUTAGE
from dstackd.core.nudges import Task
from fleets.allocations import desire, release
from fleets.decisions.terminations import Termination
from fleets.statuses import Desired, Ending
from fleets.volumes.claims import release_volumes
from runs.decisions.endings import decide_job_reason
from runs.decisions.retry import decide_outcome
from runs.decisions.run_status import UNDER_WAY, Outcome, Verdict
from runs.jobs import terminate_job
from runs.launches import follow_launches, stop_awaiting
from runs.limits import inactive_at, is_overdue, why_underused
from runs.models import Job, Run
from runs.parameter_sweeps.waking import wake_parameter_sweep
from runs.placements import with_ports
from runs.statuses import JOB_PROGRESS, RUN_PROGRESS, JobReason, JobStatus, RunReason, RunStatus

# After these, a scheduled run waits for its next trigger.
NATURAL_ENDS = (RunReason.ALL_JOBS_DONE, RunReason.JOB_FAILED, RunReason.RETRY_LIMIT_EXCEEDED)


@dataclass
class Pass(ABC):
    changes: Changes
    run: Run
    jobs: list[Job]
    now: datetime

    @abstractmethod
    def take(self) -> None: ...

    @abstractmethod
    def resubmit(self, *, is_retry: bool) -> None:
        """The run has been pending, and its time has come."""

    @property
    def is_aborted(self) -> bool:
        return self.run.reason == RunReason.ABORTED_BY_USER

    @property
    def server_was_down(self) -> bool:
        return self.run.due_at is not None and self.now - self.run.due_at > OUTAGE

    def jobs_in(self, *statuses: JobStatus) -> list[Job]:
        return [job for job in self.jobs if job.status in statuses]

    def follow_launches(self) -> bool:
        """Say whether the jobs have just got their allocations, which are not stored until the pass ends."""
        awaiting: defaultdict[int, list[Job]] = defaultdict(list)
        for job in self.jobs_in(*JOB_PROGRESS) if self.run.status in RUN_PROGRESS else ():
            if job.awaited_id:
                awaiting[job.replica_num].append(job)
        for jobs in awaiting.values():
            follow_launches(self.changes, jobs, now=self.now)
            if jobs[0].allocation_id is not None:
                self.changes.nudge(Task.PROCESS_RUN, self.run.id)
                return True
        return False

    def follow_starts(self) -> None:
        for job in self.jobs_in(JobStatus.PROVISIONING, JobStatus.PULLING):
            if (allocation := job.allocation) is None:  # Its instance is still starting.
                continue
            if job.status == JobStatus.PROVISIONING and (allocation.pulling_at or allocation.started_at):
                self.changes.transition(job, JobStatus.PULLING)
            if allocation.started_at:
                self.changes.transition(job, JobStatus.RUNNING, started_at=allocation.started_at)
            if allocation.ports:
                self.changes.update(job, placement=with_ports(job.placement, allocation.ports))

    def follow_ends(self) -> None:
        for job in self.jobs_in(*JOB_PROGRESS):
            if (allocation := job.allocation) and allocation.ending:
                ending = Ending(allocation.ending)
                is_taken_back = job.on_spot or (
                    ending is Ending.LOST
                    and allocation.instance.termination_reason == Termination.INTERRUPTED
                )
                reason = decide_job_reason(ending, allocation.exit_status, may_be_taken_back=is_taken_back)
                terminate_job(self.changes, job, reason, allocation.message)

    def enforce_limits(self) -> None:
        for job in self.limited_jobs():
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
        if self.server_was_down:  # Nobody could have attached.
            self.changes.update(job, attached_until=self.now)
            return False
        return True

    def limited_jobs(self) -> list[Job]:
        return self.jobs_in(JobStatus.RUNNING) if self.run.status in RUN_PROGRESS else []

    def outcome(self, job: Job) -> Outcome:
        if job.status in UNDER_WAY:
            return UNDER_WAY[JobStatus(job.status)]
        if job.is_requeued:
            return Outcome.TO_RETRY
        window_from = job.next_window_from(self.now)
        return decide_outcome(
            JobReason(job.reason), job.job_spec.retry, window_from=window_from, now=self.now
        )

    def follow_verdict(self, verdict: Verdict) -> None:
        if verdict.status != self.run.status:
            reason = verdict.reason or ""
            self.changes.transition(self.run, verdict.status, why=reason, reason=reason)

    def wait(self, until: datetime, *, why: str, retry_count: int) -> None:
        why = f"{why} at {until:%Y-%m-%d %H:%M:%S} UTC"
        fields = {"resume_at": until, "retry_count": retry_count, "reason": "", "fleet_id": None}
        self.changes.transition(self.run, RunStatus.PENDING, why=why, **fields)

    def stop_jobs(self) -> None:
        reason = RunReason(self.run.reason).job_reason if self.run.reason else JobReason.TERMINATED_BY_SERVER
        for job in self.jobs:
            overrides_stop = (
                reason is JobReason.ABORTED_BY_USER and job.reason == JobReason.TERMINATED_BY_USER
            )
            if job.status in JOB_PROGRESS or (overrides_stop and not job.is_finished):
                terminate_job(self.changes, job, reason)

    def finish_jobs(self, *, draining_ids: Collection[UUID] = ()) -> None:
        """A job is final only once its workload is gone, its last byte stored, its volumes detached."""
        running, ended = [], []
        terminating = self.jobs_in(JobStatus.TERMINATING)
        stop_awaiting(self.changes, terminating, now=self.now)
        detaching_ids = self._detach_volumes(terminating)
        for job in terminating:
            allocation = job.allocation
            if allocation and not allocation.ending:
                running += [allocation] if self.is_aborted or job.id not in draining_ids else []
                continue
            if job.id in detaching_ids or job.id in draining_ids:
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
            Desired.KILL if self.is_aborted else Desired.STOP,
        )

    def _detach_volumes(self, jobs: Sequence[Job]) -> set[UUID]:
        """Return the allocations whose volumes are not detached yet."""
        ended = [
            job.allocation for job in jobs if job.has_volumes and job.allocation and job.allocation.ending
        ]
        if not ended:
            return set()
        seconds = 0 if self.is_aborted else jobs[0].job_spec.stop_duration
        force_at = None if seconds is None else self.now + timedelta(seconds=seconds)
        return release_volumes(self.changes, ended, force_at=force_at, now=self.now)

    def finish_or_resume(self) -> None:
        run = self.run
        if run.status == RunStatus.TERMINATING:
            schedule = run.run_spec.merged_profile.schedule if run.reason in NATURAL_ENDS else None
            if schedule and (trigger := schedule.next_after(self.now)):
                self.wait(trigger, why=f"{run.reason}; next trigger", retry_count=0)
            else:
                self.changes.transition(
                    run, RunReason(run.reason).final_status, finished_at=self.now, resume_at=None
                )
        elif run.resume_at is not None and run.resume_at <= self.now:
            is_retry = run.retry_count > 0
            if not is_retry:
                self.changes.update(run, triggered_at=run.resume_at)
            self.changes.transition(run, RunStatus.SUBMITTED, resume_at=None)
            self.resubmit(is_retry=is_retry)

    def conclude(self, due_at: datetime | None) -> None:
        if self.run.fleet_id and not self.run.reason and not any(map(_is_in_a_fleet, self.jobs)):
            self.changes.update(self.run, fleet_id=None)  # So that it may land in another.
        self.changes.update(self.run, due_at=due_at, processed_at=self.now, error_count=0)
        if self.run.finished_at is not None:
            self._wake_those_who_wait()

    def _wake_those_who_wait(self) -> None:
        if self.run.is_awaited:  # One more pass tells them, once this one has committed.
            self.changes.update(self.run, due_at=self.now)
            self.changes.nudge(Task.PROCESS_RUN, self.run.id)
        if self.run.parameter_sweep_id:
            wake_parameter_sweep(self.changes, self.run.parameter_sweep_id, now=self.now)


def _is_in_a_fleet(job: Job) -> bool:
    return not job.is_finished and bool(job.allocation_id or job.awaited_id)
