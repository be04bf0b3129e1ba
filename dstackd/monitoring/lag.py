"""How far behind each loop is."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from django.db.models import Min, QuerySet
from django.db.models.functions import Greatest
from django_celery_beat.models import PeriodicTask

from backends.models import Stock
from dstackd.monitoring.totals import read_last_endings
from dstackd.schedule import SWEEP_SECONDS
from dstackd.webhooks.models import Delivery
from fleets.models import Fleet, Instance
from fleets.models.gateways import Gateway
from fleets.models.launches import PlacementGroup
from fleets.models.volumes import Volume
from fleets.statuses import FleetStatus
from runs.models import Job, ParameterSweep, Run
from runs.statuses import RUN_PROGRESS


@dataclass(frozen=True)
class Loop:
    sweep: str
    is_enabled: bool
    lag: timedelta | None  # How long its oldest due work has waited. None: it has no due times.
    swept_at: datetime | None
    has_failed: bool  # Its latest sweep.
    overdue_by: timedelta


def read_loops(*, now: datetime) -> list[Loop]:
    endings, due_work = read_last_endings(), _due_work()
    entries: defaultdict[str, list[PeriodicTask]] = defaultdict(list)
    for entry in PeriodicTask.objects.enabled().select_related("interval", "crontab", "solar", "clocked"):
        entries[entry.task].append(entry)
    loops = []
    for sweep in SWEEP_SECONDS:
        swept_at, failed_at = endings.get((sweep, "ok")), endings.get((sweep, "failed"))
        lags = [_lag(rows, column, now) for rows, column in due_work.get(sweep, ())]
        loops.append(
            Loop(
                sweep,
                is_enabled=bool(entries[sweep]),
                lag=max(lags, default=None),
                swept_at=swept_at,
                has_failed=failed_at is not None and (swept_at is None or swept_at < failed_at),
                overdue_by=min(
                    (_overdue_by(entry, swept_at) for entry in entries[sweep]), default=timedelta()
                ),
            )
        )
    return loops


def _due_work() -> dict[str, list[tuple[QuerySet[Any], str]]]:
    """Each sweep's rows, and the column that says when one is due."""
    # A job that waits for room is not late. One that no pass has yet explained that to is.
    unseen_jobs = Job.objects.waiting().filter(waits_for="", job_num=0, run__status__in=RUN_PROGRESS)
    # A terminating fleet stays due for as long as its instances take.
    fleets = Fleet.objects.filter(status=FleetStatus.ACTIVE)
    # A receiver that is out of service is no fault of the loop.
    deliveries = Delivery.objects.filter(webhook__is_active=True, webhook__failures=0, due_at__isnull=False)
    # A test is backdated, to go ahead of the backlog. And none could be sent while its webhook was off.
    deliveries = deliveries.annotate(sendable_at=Greatest("due_at", "webhook__resume_at"))
    return {
        "process_runs": [(Run.objects.all(), "due_at"), (ParameterSweep.objects.all(), "due_at")],
        "process_submitted_jobs": [(unseen_jobs, "submitted_at")],
        "process_instances": [(Instance.objects.all(), "due_at"), (Instance.objects.all(), "machine_due_at")],
        "process_fleets": [(fleets, "due_at"), (PlacementGroup.objects.all(), "due_at")],
        "process_volumes": [(Volume.objects.all(), "due_at")],
        "process_gateways": [(Gateway.objects.all(), "due_at")],
        "refresh_backends": [(Stock.objects.filter(account__deleted_at=None), "due_at")],
        "process_webhooks": [(deliveries, "sendable_at")],
    }


def _lag(rows: QuerySet[Any], column: str, now: datetime) -> timedelta:
    oldest: datetime | None = rows.filter(**{f"{column}__lte": now}).aggregate(oldest=Min(column))["oldest"]
    return now - (oldest or now)


def _overdue_by(entry: PeriodicTask, swept_at: datetime | None) -> timedelta:
    if entry.last_run_at is None:  # It is new, or has just been enabled.
        since = max(entry.date_changed, swept_at or entry.date_changed)
    else:
        since = swept_at or entry.last_run_at
    remaining: timedelta = entry.schedule.remaining_estimate(since)
    return max(-remaining, timedelta())
