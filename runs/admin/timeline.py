"""A run's events, jobs and attempts on one axis of time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import ClassVar

from dstackd.core.admin.cells import Tone, badge, duration, moment, tone_of
from dstackd.core.admin.sections import link, list_url
from dstackd.core.models import EventTarget
from fleets.models import ImportedFleet, Instance
from runs.admin.explanations import explain_job
from runs.models import Job, Run

MAX_LANES = 30
MAX_MARKS = 100


@dataclass(frozen=True)
class Stretch:
    """Its place is in percent of the axis."""

    left: float
    width: float
    tone: Tone
    label: str


@dataclass(frozen=True)
class Lane:
    name: str
    attempt: int | str
    status: str
    instance: str
    explanation: str
    stretches: Sequence[Stretch]


@dataclass(frozen=True)
class Timeline:
    template: ClassVar[str] = "admin/runs/timeline.html"

    start: str
    end: str
    events: Sequence[Stretch]
    lanes: Sequence[Lane]
    rest_url: str | None
    title: str = "Timeline"


@dataclass(frozen=True)
class _Axis:
    start: datetime
    end: datetime

    def stretch(self, start: datetime, end: datetime, tone: Tone, label: str) -> Stretch:
        percent = max(self.end - self.start, timedelta(milliseconds=1)) / 100
        left, right = (min(max((at - self.start) / percent, 0), 100) for at in (start, end))
        return Stretch(round(left, 2), round(max(right - left, 0), 2), tone, label)


def timeline_of(run: Run, jobs: Sequence[Job], now: datetime) -> Timeline:
    """`jobs` are the latest first. If some are left out, so is the time before those that are shown."""
    shown, is_cut = jobs[:MAX_LANES], len(jobs) > MAX_LANES
    axis = _Axis(shown[-1].submitted_at if is_cut else run.submitted_at, run.finished_at or now)
    targets = EventTarget.objects.filter(subject_id=run.id).order_by("-id")[:MAX_MARKS]
    events = [
        axis.stretch(at, at, "quiet", f"{at:%H:%M:%S} {message}")
        for at, message in targets.values_list("event__recorded_at", "event__message")
        if at >= axis.start
    ]
    in_order = sorted(shown, key=lambda job: (job.replica_num, job.job_num, job.submission_num))
    lanes = [_lane(job, axis) for job in in_order]
    rest_url = f"{list_url(Job)}?q={run.id}" if is_cut else None
    return Timeline(moment(axis.start), moment(axis.end), events, lanes, rest_url)


def instance_link(job: Job) -> str:
    if job.allocation is None:
        return "-"
    host = job.allocation.instance
    is_own = host.project_id == job.project_id
    return link(Instance, host.id, host) if is_own else link(ImportedFleet, host.fleet_id, host)


def _lane(job: Job, axis: _Axis) -> Lane:
    name, stretches = link(Job, job.id, job.name), list(_stretches(job, axis))
    return Lane(
        name, job.submission_num + 1, badge(job.status), instance_link(job), explain_job(job), stretches
    )


def _stretches(job: Job, axis: _Axis) -> Iterator[Stretch]:
    phases: list[tuple[datetime | None, Tone, str]] = [
        (job.started_at, tone_of(job.status) if job.status in ("done", "failed") else "busy", "Running"),
        (job.placed_at, "waiting", "Starting"),
        (job.submitted_at, "quiet", "Queued"),
    ]
    end = job.finished_at or axis.end
    for start, tone, phase in phases:
        if start is not None:
            yield axis.stretch(start, end, tone, f"{phase} for {duration(end - start)}")
            end = start
