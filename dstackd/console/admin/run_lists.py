"""The home's two short lists: the runs that wait, and those that failed."""

from datetime import datetime, timedelta
from typing import Any

from django.db.models import OuterRef, Prefetch, QuerySet, Subquery
from django.utils.html import format_html
from django.utils.text import Truncator

from dstackd.core.admin.cells import duration
from dstackd.core.admin.sections import Table, link, list_url
from dstackd.core.models import Project
from dstackd.usage.overview import queued_runs, within
from runs.admin.explanations import BACK_TO_THE_QUEUE, EXPLAINING_COLUMNS, explain_run
from runs.models import Job, Run
from runs.statuses import JobStatus, RunStatus

MAX_ROWS = 5
MAX_REASON_LENGTH = 160
RECENT = timedelta(days=7)


def queue_table(projects: QuerySet[Project], count: int, now: datetime) -> Table:
    """By priority and age."""
    waiting = Job.objects.filter(run=OuterRef("id"), status=JobStatus.SUBMITTED)
    runs = _named(queued_runs(projects)).order_by("-priority", "triggered_at", "id")
    reason = Subquery(waiting.order_by("-waits_for").values("waits_for")[:1])
    rows = []
    for run in runs.annotate(why=reason)[:MAX_ROWS]:
        why = run.why or "The scheduler has not seen it yet"
        if run.status == RunStatus.PENDING and run.resume_at:
            pause = run.resume_at - now
            why = f"Its next retry is in {duration(pause)}" if pause > timedelta() else BACK_TO_THE_QUEUE
        rows.append([_who(run), _short(why), _nowrap(duration(now - run.triggered_at))])
    rest_url = f"{list_url(Run)}?status__exact={RunStatus.SUBMITTED}" if count > len(rows) else None
    return Table("Queue", ["run", "reason", "waited"], rows, rest_url, if_empty="No run is waiting.")


def failures_table(projects: QuerySet[Project], now: datetime) -> Table:
    failed = Run.objects.filter(within(projects), status=RunStatus.FAILED, finished_at__gt=now - RECENT)
    jobs = Prefetch("jobs", Job.objects.current().only("run_id", *EXPLAINING_COLUMNS), to_attr="current_jobs")
    runs: list[Any] = list(_named(failed).prefetch_related(jobs).order_by("-finished_at")[: MAX_ROWS + 1])
    rows = [
        [
            _who(run),
            _short(explain_run(run, run.current_jobs)),
            _nowrap(f"{duration(now - (run.finished_at or now))} ago"),
        ]
        for run in runs[:MAX_ROWS]
    ]
    rest_url = f"{list_url(Run)}?status__exact={RunStatus.FAILED}" if len(runs) > MAX_ROWS else None
    if_empty = f"No run has failed in the last {RECENT.days} days."
    return Table("Recent failures", ["run", "reason", "ended"], rows, rest_url, if_empty)


def _named(runs: QuerySet[Run]) -> QuerySet[Run]:
    own = ("name", "status", "reason", "hold_note", "triggered_at", "resume_at", "finished_at")
    return runs.select_related("project", "user").only(*own, "project__name", "user__name")


def _who(run: Run) -> str:
    return format_html(
        '{}<small class="quiet">{} in {}</small>', link(Run, run.id, run), run.user, run.project
    )


def _short(text: str) -> str:
    return Truncator(text).chars(MAX_REASON_LENGTH)


def _nowrap(text: str) -> str:
    return format_html('<span class="unbroken">{}</span>', text)
