"""A run's status, from its jobs."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from runs.statuses import JobStatus, RunReason, RunStatus


class Outcome(Enum):
    """What a job's latest submission counts as."""

    SUBMITTED = auto()
    PROVISIONING = auto()
    RUNNING = auto()
    DONE = auto()
    TO_RETRY = auto()
    RETRY_EXPIRED = auto()
    FAILED = auto()


@dataclass(frozen=True)
class JobFacts:
    outcome: Outcome
    job_num: int = 0
    replica_num: int = 0


@dataclass(frozen=True)
class Verdict:
    status: RunStatus
    reason: RunReason | None = None


UNDER_WAY = {
    JobStatus.SUBMITTED: Outcome.SUBMITTED,
    JobStatus.PROVISIONING: Outcome.PROVISIONING,
    JobStatus.PULLING: Outcome.PROVISIONING,
    JobStatus.RUNNING: Outcome.RUNNING,
}
_FURTHEST_FIRST = {
    Outcome.RUNNING: RunStatus.RUNNING,
    Outcome.PROVISIONING: RunStatus.PROVISIONING,
    Outcome.SUBMITTED: RunStatus.SUBMITTED,
}


def decide_run_status(jobs: Sequence[JobFacts], *, ends_with_master: bool = False) -> Verdict:
    """Return what a run that is under way should become. The first rule that fits decides."""
    if any(job.outcome is Outcome.FAILED for job in jobs):
        return Verdict(RunStatus.TERMINATING, RunReason.JOB_FAILED)
    if any(job.outcome is Outcome.RETRY_EXPIRED for job in jobs):
        return Verdict(RunStatus.TERMINATING, RunReason.RETRY_LIMIT_EXCEEDED)
    if ends_with_master and any(job.job_num == 0 and job.outcome is Outcome.DONE for job in jobs):
        return Verdict(RunStatus.TERMINATING, RunReason.ALL_JOBS_DONE)
    # A replica is retried whole, so its surviving jobs are about to stop and show no progress.
    retrying = {job.replica_num for job in jobs if job.outcome is Outcome.TO_RETRY}
    outcomes = {job.outcome for job in jobs if job.replica_num not in retrying}
    for outcome, status in _FURTHEST_FIRST.items():
        if outcome in outcomes:
            return Verdict(status)
    if Outcome.DONE in outcomes and not retrying:
        return Verdict(RunStatus.TERMINATING, RunReason.ALL_JOBS_DONE)
    return Verdict(RunStatus.PENDING)
