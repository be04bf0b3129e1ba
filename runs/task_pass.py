"""One pass over a task or a dev environment: a single replica, whose jobs start and are retried together."""

from datetime import datetime

from dstackd.core.nudges import Task
from fleets.allocations import desire
from fleets.specs.profile import StopCriteria
from fleets.statuses import Desired
from runs.decisions.retry import decide_retry_count, pause_before
from runs.decisions.run_status import JobFacts, Outcome, decide_run_status
from runs.jobs import submit_jobs
from runs.lanes import UNFILED, turn_of
from runs.launches import LAUNCH_CHECK_INTERVAL
from runs.limits import next_check_at
from runs.models import Job
from runs.passes import Pass
from runs.statuses import JOB_PROGRESS, RUN_PROGRESS, JobReason, JobStatus, RunStatus


class TaskPass(Pass):
    def take(self) -> None:
        # Starts and ends count apart, so that a job too quick to be seen running still shows every step.
        if self.follow_launches():
            return
        self.follow_starts()
        self._follow_jobs()
        self.follow_ends()
        self.enforce_limits()
        self._follow_jobs()
        self._start_late_jobs()
        if self.run.status not in RUN_PROGRESS:
            self.stop_jobs()
        self.finish_jobs()
        if all(job.is_finished for job in self.jobs):
            self.finish_or_resume()
        self._follow_deployment()
        self._follow_priority()
        self.conclude(self._next_due_at())

    def resubmit(self, *, is_retry: bool) -> None:
        self.jobs = submit_jobs(self.changes, self.run, self.jobs, is_retry=is_retry, now=self.now)

    def _start_late_jobs(self) -> None:
        allocations = [job.allocation for job in self.jobs if job.allocation]
        held = [allocation for allocation in allocations if allocation.desired == Desired.HOLD]
        if self.run.status in RUN_PROGRESS and all(
            allocation.started_at for allocation in allocations if allocation.desired != Desired.HOLD
        ):
            desire(self.changes, held, Desired.RUN)

    def _follow_jobs(self) -> None:
        run = self.run
        if run.status not in RUN_PROGRESS:
            return
        facts = [JobFacts(self.outcome(job), job.job_num, job.replica_num) for job in self.jobs]
        by_master = (
            len(self.jobs) > 1 and run.run_spec.merged_profile.stop_criteria is StopCriteria.MASTER_DONE
        )
        verdict = decide_run_status(facts, ends_with_master=by_master)
        if verdict.status is RunStatus.PENDING:
            self._wait_to_retry(next(job for job in self.jobs if self.outcome(job) is Outcome.TO_RETRY))
        else:
            self.follow_verdict(verdict)

    def _wait_to_retry(self, failed: Job) -> None:
        if failed.is_requeued:
            self.wait(self.now, why="back in the queue", retry_count=max(self.run.retry_count, 1))
            return
        ran_for = self.now - (failed.started_at or self.now) if failed.allocation_id else None
        count = decide_retry_count(self.run.retry_count, JobReason(failed.reason), ran_for=ran_for)
        self.wait(self.now + pause_before(count), why=f"retry {count}", retry_count=count)

    def _follow_deployment(self) -> None:
        """An update in place leaves a task's jobs as they are, so they just take its number."""
        for job in self.jobs_in(*JOB_PROGRESS):
            if job.deployment_num != self.run.deployment_num:
                self.changes.update(job, deployment_num=self.run.deployment_num)

    def _follow_priority(self) -> None:
        for job in self.jobs_in(JobStatus.SUBMITTED):
            if job.turn not in (UNFILED, turn := turn_of(self.run)):
                self.changes.update(job, turn=turn)
                self.changes.nudge(Task.PROCESS_DOMAIN, job.project_id)

    def _next_due_at(self) -> datetime | None:
        """Only clocks need a due time. Hosts' reports and the scheduler announce themselves."""
        if self.run.status == RunStatus.PENDING and all(job.is_finished for job in self.jobs):
            return self.run.resume_at
        if any(job.awaited_id for job in self.jobs):
            return self.now + LAUNCH_CHECK_INTERVAL
        checks = (next_check_at(job, self.run, self.now) for job in self.limited_jobs())
        return min(filter(None, checks), default=None)
