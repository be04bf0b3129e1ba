from base64 import b64encode
from datetime import datetime
from typing import Annotated, Literal
from uuid import UUID

from pydantic import Field
from typing_extensions import TypedDict

from dstackd.core.api.paging import Moment
from dstackd.core.api.routes import READERS, ProjectCall, Routes
from dstackd.core.api.wire import Body
from dstackd.core.errors import NotFound
from dstackd.core.models import Event
from fleets.output import read_output
from runs.api.stand_ins import is_stand_in
from runs.models import Job

routes = Routes()


class PollLogsBody(Body):
    run_name: str
    job_submission_id: Annotated[
        UUID,
        Field(description="The run's `latest_job_submission.id`, or any of `jobs[].job_submissions[].id`."),
    ]
    start_time: Annotated[Moment | None, Field(description="Only chunks after, not at, this time.")] = None
    end_time: Annotated[Moment | None, Field(description="Only chunks before, not at, this time.")] = None
    descending: Annotated[bool, Field(description="The newest chunk first.")] = False
    next_token: Annotated[
        Annotated[str, Field(pattern=r"^[0-9]{1,18}$")] | None,
        Field(description="From the last page. Send the other fields unchanged."),
    ] = None
    limit: Annotated[int, Field(ge=0, le=1000, description="In chunks, not lines.")] = 100
    diagnose: Annotated[bool, Field(description="Events in place of output, all on one page.")] = False


class LogChunkReply(TypedDict):
    timestamp: datetime
    log_source: Literal["stdout"]
    message: str
    """Raw output, in base64. A chunk may end inside a line or a character."""


class LogPageReply(TypedDict):
    logs: list[LogChunkReply]
    next_token: str | None
    """Null on the last page. To follow a live job, go on with the last `timestamp` as `start_time`."""


@routes.project("logs/poll", READERS)
def poll_logs(call: ProjectCall, body: PollLogsBody) -> LogPageReply:
    """Read a page of a job submission's output or, with `diagnose`, its events."""
    job_id = body.job_submission_id
    if not (
        Job.objects.filter(id=job_id, project=call.project, run__name=body.run_name).exists()
        or is_stand_in(job_id, call.project, body.run_name)
    ):
        raise NotFound(f"Run '{body.run_name}' has no job submission {job_id} in project '{call.project}'.")
    if body.diagnose:
        return {"logs": _history(body), "next_token": None}
    page = read_output(
        job_id,
        from_offset=int(body.next_token) if body.next_token else None,
        after=body.start_time,
        before=body.end_time,
        descending=body.descending,
        limit=body.limit,
    )
    logs = [_present(piece.received_at, piece.data) for piece in page.pieces]
    return {"logs": logs, "next_token": None if page.next_offset is None else str(page.next_offset)}


def _history(body: PollLogsBody) -> list[LogChunkReply]:
    """`dstack logs --diagnose` shows the job's events. A submission has about ten, so they make one page."""
    events = Event.objects.filter(targets__subject_id=body.job_submission_id)
    if body.start_time:
        events = events.filter(recorded_at__gt=body.start_time)
    if body.end_time:
        events = events.filter(recorded_at__lt=body.end_time)
    return [
        _present(event.recorded_at, f"{event.recorded_at:%Y-%m-%d %H:%M:%S} {event.message}\n".encode())
        for event in events.order_by("-recorded_at" if body.descending else "recorded_at")
    ]


def _present(moment: datetime, data: bytes) -> LogChunkReply:
    return {"timestamp": moment, "log_source": "stdout", "message": b64encode(data).decode()}
