"""The few words that `dstack ps` prints under STATUS and ERROR. The client colours some by their text."""

from collections.abc import Sequence

from dstackd.core.api.wire import ClientVersion
from dstackd.core.text import without_markup
from runs.models import Job, Run, Service
from runs.specs.older_clients import is_older
from runs.statuses import JobReason, JobStatus, RunReason, RunStatus

_ENDINGS: dict[str, str] = {
    JobReason.NO_CAPACITY: "no capacity",
    JobReason.INTERRUPTED: "interrupted",
    JobReason.TERMINATED_BY_USER: "stopped",
}
_SELF_EXPLANATORY = (
    "",
    JobReason.DONE_BY_RUNNER,
    JobReason.EXITED_WITH_ERROR,
    JobReason.ABORTED_BY_USER,
    JobReason.TERMINATED_BY_USER,
    JobReason.TERMINATED_BY_SERVER,
    JobReason.SCALED_DOWN,
)


def job_status_message(job: Job) -> str:
    if job.status == JobStatus.SUBMITTED and job.waits_for:
        return f"waiting: {_mid_sentence(job.waits_for)}"
    if not job.is_finished:
        return job.status
    if job.reason in (JobReason.DONE_BY_RUNNER, JobReason.EXITED_WITH_ERROR):
        return f"exited ({job.exit_status if job.status == JobStatus.FAILED else 0})"
    return _ENDINGS.get(job.reason, "error" if job.status == JobStatus.FAILED else job.status)


def job_error(job: Job) -> str | None:
    is_by_server = job.is_dismissed or job.reason == JobReason.TERMINATED_BY_SERVER
    if job.reason in _SELF_EXPLANATORY and not (is_by_server and job.message):
        return None
    return without_markup(job.message) or job.reason.replace("_", " ")


def printable(message: str, version: ClientVersion) -> str | None:
    """Older clients read even a termination's message as markup."""
    return (without_markup(message) if is_older(version) else message) or None


def run_status_message(run: Run, jobs: Sequence[Job], service: Service | None) -> str:
    if run.held_for and run.status == RunStatus.PENDING:
        return f"waiting: {_mid_sentence(run.hold_note)}"
    if service and service.note:
        return f"{run.status}: {_mid_sentence(service.note)}"
    if run.status == RunStatus.PENDING and run.retry_count:
        requeued = next((job for job in jobs if job.is_requeued), None)
        return f"requeuing: {_mid_sentence(requeued.message)}" if requeued else "retrying"
    if run.status == RunStatus.SUBMITTED and jobs:
        return job_status_message(jobs[0])
    if jobs and all(job.status == JobStatus.PULLING for job in jobs):
        return JobStatus.PULLING
    return run.status


def run_error(run: Run) -> str | None:
    if run.held_for and run.reason == RunReason.JOB_FAILED:
        return run.hold_note
    is_error = run.reason in (RunReason.RETRY_LIMIT_EXCEEDED, RunReason.SERVER_ERROR)
    return run.reason.replace("_", " ") if is_error else None


def _mid_sentence(text: str) -> str:
    return without_markup(text[0].lower() + text[1:])
