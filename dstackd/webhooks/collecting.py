"""Turns events into deliveries, after the fact, so that those who record events do nothing for webhooks.

Event targets have serial ids, but PostgreSQL hands those out before the commit. So an id that is missing
below the bookmark may still appear. It is kept as a *gap*, and looked for again in each sweep.
"""

import logging
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple
from uuid import UUID

from django.db import transaction
from django.db.models import F, Max, Min, Q, QuerySet

from dstackd.core.locks import exclusively
from dstackd.core.models import Event, EventTarget
from dstackd.core.prepared import prepared
from dstackd.webhooks.models import Bookmark, Delivery, DeliveryStatus, Webhook
from dstackd.webhooks.payloads import describe_events

BATCH_SIZE = 200
MAX_BATCHES = 50  # Then the next sweep goes on.
MAX_BACKLOG = 10_000
GAP_LIFETIME = timedelta(hours=1)  # By then it was rolled back: no transaction may idle for over 10 s.
MAX_GAPS = 500
NEVER_PRUNED_WITHIN = timedelta(hours=12)

logger = logging.getLogger(__name__)


class Gap(NamedTuple):
    first: int
    last: int
    seen_at: float


def last_target_id() -> int:
    return EventTarget.objects.aggregate(last=Max("id"))["last"] or 0


@prepared
def active_webhook_ids() -> QuerySet[Webhook, UUID]:
    return Webhook.objects.filter(is_active=True).values_list("id", flat=True)


def collect_events(now: datetime) -> bool:
    """Return whether any webhook is active. If none is, it has made one query."""
    if not active_webhook_ids():
        return False
    exclusively([("bookmark", 1)], lambda: _collect(now))
    return True


def _collect(now: datetime) -> None:
    served: set[UUID] = set()
    for _ in range(MAX_BATCHES):
        if _collect_batch(served, now) < BATCH_SIZE:
            break
    for webhook_id in served:
        trim_backlog(webhook_id)


def trim_backlog(webhook_id: UUID) -> None:
    pending = Delivery.objects.filter(webhook_id=webhook_id, status=DeliveryStatus.PENDING)
    oldest = pending.order_by("-created_at", "-id").values("id")[MAX_BACKLOG:]
    if count := pending.filter(id__in=oldest).delete()[0]:
        Webhook.objects.filter(id=webhook_id).update(dropped=F("dropped") + count)
        logger.warning("The backlog of webhook %s is full, so its oldest %d are dropped", webhook_id, count)


@transaction.atomic
def _collect_batch(served: set[UUID], now: datetime) -> int:
    """The deliveries and the bookmark are one commit. Return how many targets it read."""
    bookmark, _ = Bookmark.objects.select_for_update().get_or_create(id=1)
    before = bookmark.last_id, bookmark.gaps
    _find_place(bookmark, now)
    gaps = [Gap(*gap) for gap in bookmark.gaps]
    unread = Q(id__gt=bookmark.last_id)
    for gap in gaps:
        unread |= Q(id__range=(gap.first, gap.last))
    found = dict(EventTarget.objects.filter(unread).order_by("id").values_list("id", "event_id")[:BATCH_SIZE])
    if found:
        served.update(_add_deliveries(set(found.values()), now))
    if len(found) < BATCH_SIZE:  # Every gap has just been looked at, however long the server was down.
        gaps = [gap for gap in gaps if gap.seen_at > (now - GAP_LIFETIME).timestamp()]
    last_id = max([bookmark.last_id, *found])
    gaps.append(Gap(bookmark.last_id + 1, last_id, now.timestamp()))
    bookmark.last_id = last_id
    bookmark.gaps = [list(rest) for gap in gaps for rest in _without(gap, list(found))][-MAX_GAPS:]
    if (bookmark.last_id, bookmark.gaps) != before:
        bookmark.save()
    return len(found)


def _find_place(bookmark: Bookmark, now: datetime) -> None:
    """Skip what happened while no webhook was active."""
    start = Webhook.objects.filter(is_active=True).aggregate(start=Min("starts_after"))["start"] or 0
    bookmark.last_id = max(bookmark.last_id, start)
    if last_target_id() < bookmark.last_id:
        # The last ones are pruned. If there are fresh events even so, a copy of the database reuses ids.
        fresh = EventTarget.objects.filter(event__recorded_at__gt=now - NEVER_PRUNED_WITHIN)
        if (first := fresh.aggregate(first=Min("id"))["first"]) is not None:
            bookmark.last_id, bookmark.gaps = first - 1, []
            Webhook.objects.filter(starts_after__gte=first).update(starts_after=first - 1)


def _without(gap: Gap, ids: Sequence[int]) -> Iterator[Gap]:
    first = gap.first
    for found in [*ids[bisect_left(ids, gap.first) : bisect_right(ids, gap.last)], gap.last + 1]:
        if first < found:
            yield Gap(first, found - 1, gap.seen_at)
        first = found + 1


def _add_deliveries(event_ids: Collection[UUID], now: datetime) -> set[UUID]:
    targets: defaultdict[Event, list[EventTarget]] = defaultdict(list)
    rows = EventTarget.objects.filter(event_id__in=event_ids).select_related("event__actor", "project")
    for target in rows.order_by("id"):
        targets[target.event].append(target)
    # Read after the events, so that it has every webhook that is older than they. Locked against deletion.
    projects = {own[0].project_id for own in targets.values()} - {None}
    webhooks = Webhook.objects.filter(Q(project=None) | Q(project__in=projects), is_active=True)
    wanted = [
        (webhook, event)
        for webhook in webhooks.order_by("id").select_for_update(no_key=True)
        for event, own in targets.items()
        if _wants(webhook, event, own[0])
    ]
    payloads = describe_events({event: targets[event] for _, event in wanted})
    deliveries = [
        Delivery(
            webhook=webhook,
            event_id=event.id,
            payload=payloads[event],
            created_at=event.recorded_at,
            due_at=min(event.recorded_at, now),
        )
        for webhook, event in wanted
    ]
    # An event's targets may be in two batches.
    Delivery.objects.bulk_create(deliveries, batch_size=1000, ignore_conflicts=True)
    return {webhook.id for webhook, _ in wanted}


def _wants(webhook: Webhook, event: Event, subject: EventTarget) -> bool:
    return (
        subject.id > webhook.starts_after
        and webhook.project_id in (None, subject.project_id)
        and (not webhook.kinds or subject.kind in webhook.kinds)
        and (not webhook.statuses or event.status in webhook.statuses)
    )
