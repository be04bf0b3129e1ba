"""Request counts, which all web processes and gateways add to, and the autoscaler reads."""

from collections.abc import Collection, Mapping
from datetime import datetime, timedelta
from uuid import UUID

from django.db.models import Sum

from dstackd.core.changes import atomic_changes
from dstackd.core.nudges import Task
from fleets.models import RequestCount

KEPT_FOR = timedelta(minutes=10)  # Longer than any scaling window.


def record_requests(counts: Mapping[UUID, int], *, unserved: Collection[UUID] = (), now: datetime) -> None:
    """By owner. The `unserved` have no replica for a request, and are woken at once."""
    with atomic_changes() as changes:
        for owner_id in {*counts, *unserved}:
            changes.create(RequestCount(owner_id=owner_id, counted_at=now, count=counts.get(owner_id, 0)))
        for owner_id in unserved:
            changes.nudge(Task.PROCESS_RUN, owner_id)


def count_requests(owner_id: UUID, *, since: datetime) -> int | None:
    """None if none came, and none waited."""
    counts = RequestCount.objects.filter(owner_id=owner_id, counted_at__gt=since)
    total: int | None = counts.aggregate(total=Sum("count"))["total"]
    return total


def prune_request_counts(*, now: datetime) -> None:
    RequestCount.objects.filter(counted_at__lt=now - KEPT_FOR).delete()
