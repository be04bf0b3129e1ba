"""Why a run or a job is as it is, in a sentence."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from django.template.defaultfilters import pluralize
from django.utils.text import Truncator

from dstackd.core.admin.cells import badge, tone_of
from dstackd.core.text import as_sentences
from runs.models import Job, Run
from runs.statuses import JobReason, JobStatus, RunReason, RunStatus

EXPLAINING_COLUMNS = (
    *("name", "status", "reason", "message", "waits_for"),
    *("exit_status", "is_dismissed", "is_requeued"),
)
BACK_TO_THE_QUEUE = "It goes back to the queue once its jobs have stopped"

_LISTED_LENGTH = 90
_JOB_REASONS: dict[str, str] = {
    JobReason.DONE_BY_RUNNER: "",
    JobReason.ABORTED_BY_USER: "Aborted by a user",
    JobReason.TERMINATED_BY_USER: "Stopped by a user",
    JobReason.TERMINATED_BY_SERVER: "Stopped by the server",
    JobReason.MAX_DURATION_EXCEEDED: "It reached its `max_duration`",
    JobReason.INACTIVE: "It reached its `inactivity_duration`",
    JobReason.UNDERUSED: "Its GPUs were used less than its `utilization_policy` asks",
    JobReason.NO_CAPACITY: "It found no room",
    JobReason.INTERRUPTED: "Its machine was taken away",
    JobReason.NOT_UP_IN_TIME: "Its machine did not come up in time",
    JobReason.EXECUTOR_ERROR: "It could not be run",
}
_RUN_REASONS: dict[str, str] = {
    RunReason.STOPPED_BY_USER: "Stopped by a user",
    RunReason.ABORTED_BY_USER: "Aborted by a user",
    RunReason.SERVER_ERROR: "The server failed to process it. Its log has the error",
}


@dataclass(frozen=True)
class StatusLine:
    template: ClassVar[str] = "admin/runs/status_line.html"

    status: str
    explanation: str
    title: str = ""

    @property
    def badge(self) -> str:
        return badge(self.status)

    @property
    def tone(self) -> str:
        return tone_of(self.status)


def as_listed(explanation: str) -> str:
    return Truncator(explanation).chars(_LISTED_LENGTH) or "-"


def explain_job(job: Job) -> str:
    if job.status == JobStatus.SUBMITTED:
        return as_sentences(job.waits_for or "It waits for the scheduler")
    if job.reason == JobReason.EXITED_WITH_ERROR:
        return as_sentences(f"Exited with status {job.exit_status}", job.message)
    return as_sentences(_JOB_REASONS.get(job.reason, job.reason.replace("_", " ").capitalize()), job.message)


def explain_run(run: Run, jobs: Sequence[Job]) -> str:
    """`jobs` are its current ones."""
    if run.reason in _RUN_REASONS and run.status != RunStatus.PENDING:
        return as_sentences(_RUN_REASONS[run.reason])
    if run.hold_explanation:
        return as_sentences(run.hold_explanation)
    job = most_telling(jobs)
    cause = explain_job(job) if job else ""
    if job and cause and len(jobs) > 1:
        cause = f"Job {job.name}: {cause}"
    if run.status == RunStatus.PENDING and run.retry_count and any(each.is_requeued for each in jobs):
        return as_sentences(cause, BACK_TO_THE_QUEUE)
    if run.status == RunStatus.PENDING and run.resume_at:
        when = f"{run.resume_at:%Y-%m-%d %H:%M:%S} UTC"
        return (
            as_sentences(cause, f"It is retried at {when}") if run.retry_count else f"Scheduled for {when}."
        )
    return as_sentences(
        cause, "Its `retry` has run out" if run.reason == RunReason.RETRY_LIMIT_EXCEEDED else ""
    )


def describe_progress(jobs: Sequence[Job]) -> str:
    counts = Counter(job.status for job in jobs if not job.is_dismissed)
    return ", ".join(f"{count} job{pluralize(count)} {status}" for status, count in counts.items())


def most_telling(jobs: Sequence[Job]) -> Job | None:
    """Of those that count: one that failed, else one that waits, else the first."""

    def rank(job: Job) -> tuple[bool, ...]:
        has_failed = bool(job.reason) and JobReason(job.reason).final_status is JobStatus.FAILED
        return job.is_dismissed, not has_failed, job.status != JobStatus.SUBMITTED

    return min(jobs, key=rank, default=None)
