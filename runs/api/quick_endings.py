"""`dstack apply` looks every few seconds whether it can attach. A job may be over before the first look."""

from datetime import timedelta

from django.db.models import F
from django.utils import timezone

from dstackd.core.api.wire import ClientVersion
from fleets.output import read_output
from runs.api.replies import RunReply, SubmissionReply
from runs.api.status_texts import printable
from runs.models import Run
from runs.specs.older_clients import is_older
from runs.statuses import JobReason, JobStatus, RunStatus

TIME_TO_ATTACH = timedelta(seconds=15)
LAST_LINES = 20
LAST_BYTES = 4096


def show_quick_endings(run: Run, presented: RunReply, version: ClientVersion) -> None:
    """Change the presented run so that the client shows such a job's output all the same."""
    if run.status == RunStatus.FAILED:
        _add_last_lines(run, presented["latest_job_submission"], version)
    elif run.status in (RunStatus.RUNNING, RunStatus.DONE) and is_older(version):
        for job in presented["jobs"]:
            _keep_attachable(job["job_submissions"])


def _add_last_lines(run: Run, submission: SubmissionReply | None, version: ClientVersion) -> None:
    """No client attaches to a run that has failed. It prints this message instead."""
    if submission is None or submission["termination_reason"] != JobReason.EXITED_WITH_ERROR:
        return
    unseen = run.jobs.filter(attached_until=None, finished_at__lt=F("started_at") + TIME_TO_ATTACH)
    if unseen.filter(id=submission["id"]).exists():
        pieces = read_output(submission["id"], descending=True, limit=LAST_LINES).pieces
        output = b"".join(piece.data for piece in reversed(pieces))[-LAST_BYTES:].decode(errors="replace")
        lines = [submission["termination_reason_message"], *output.splitlines()[-LAST_LINES:]]
        submission["termination_reason_message"] = printable("\n".join(filter(None, lines)), version)


def _keep_attachable(submissions: list[SubmissionReply]) -> None:
    """Older clients attach to a run that is done, but only if one of its jobs is listed as running."""
    latest = submissions[-1]
    finished_at = latest["finished_at"]
    if latest["status"] == JobStatus.DONE and finished_at and timezone.now() < finished_at + TIME_TO_ATTACH:
        # A copy, so that `latest_job_submission` stays true.
        submissions[-1] = {**latest, "status": JobStatus.RUNNING}
