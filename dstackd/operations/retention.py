"""Deleting old history. A run's time counts from its end, so a live run keeps all of its own."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from django.conf import settings
from django.contrib.sessions.models import Session
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.db.models.functions import Coalesce

from dstackd.core.models import Allowance, Event, EventTarget
from fleets.models import Allocation
from fleets.output import prune_output
from runs.models import Run

BATCH_SIZE = 500


def prune_logs(*, now: datetime) -> None:
    if (kept_for := settings.LOGS_KEPT_FOR) is None:
        return
    note = (
        f"This log was deleted on {now:%Y-%m-%d}. The server keeps logs for {kept_for.days} "
        f"day{'s' * (kept_for.days != 1)} after a run ends (DSTACKD_LOGS_KEEP_DAYS)."
    )
    old = Allocation.objects.filter(
        output_size__gt=0, output_pruned_at=None, job__run__finished_at__lt=now - kept_for
    )
    for ids in _batches(old, "pk"):
        prune_output(ids, note, now=now)


def prune_events(*, now: datetime) -> None:
    if (kept_for := settings.EVENTS_KEPT_FOR) is None:
        return
    cutoff = now - kept_for
    kept_run = Run.objects.filter(
        Q(finished_at=None) | Q(finished_at__gte=cutoff),
        id=Coalesce(OuterRef("parent_id"), OuterRef("subject_id")),  # A job's run, or the run itself.
    )
    is_wanted = Exists(EventTarget.objects.filter(Exists(kept_run), event=OuterRef("pk")))
    for ids in _batches(Event.objects.filter(~is_wanted, recorded_at__lt=cutoff), "recorded_at"):
        Event.objects.filter(id__in=ids).delete()


def prune_sessions(*, now: datetime) -> None:
    expired = Session.objects.filter(expire_date__lt=now)
    for keys in _batches(expired, "expire_date"):
        expired.filter(pk__in=keys).delete()


def prune_allowances() -> None:
    """Those of deleted users. Nobody can see or delete one, but it binds the runs that its user has left."""
    active = Run.objects.unfinished().filter(user=OuterRef("user"), project=OuterRef("project"))
    Allowance.objects.filter(~Exists(active), user__deleted_at__isnull=False).delete()


def _batches(rows: QuerySet[Any], column: str) -> Iterator[list[Any]]:
    """Primary keys, which the caller must take out of `rows`. What stays is not read a second time."""
    left = rows
    while batch := list(left.order_by(column).values_list(column, "pk")[:BATCH_SIZE]):
        yield [key for _, key in batch]
        left = rows.filter(**{f"{column}__gte": batch[-1][0]})
