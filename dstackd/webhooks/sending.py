"""Sends a webhook's due deliveries, one at a time. A row changes only after its attempt: at least once."""

import random
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import partial
from uuid import UUID

from cryptography.fernet import InvalidToken
from django.conf import settings
from django.db.models import Exists, F, OuterRef

from dstackd.core.changes import atomic_changes
from dstackd.core.connections import without_connection
from dstackd.core.encryption import decrypt
from dstackd.core.loops import fan_out
from dstackd.core.nudges import Task
from dstackd.core.outbound import Endpoint, NoAnswer, post_json
from dstackd.webhooks.addresses import permitted_among
from dstackd.webhooks.models import Delivery, DeliveryStatus, Webhook
from dstackd.webhooks.payloads import render
from dstackd.webhooks.retries import Outcome, decide_rest, decide_retry, read_retry_after
from dstackd.webhooks.signatures import signed_headers

TIME_LIMIT = timedelta(seconds=15)
TURN = timedelta(seconds=5)  # A pass starts no attempt after that, so that other webhooks get its thread.
FORMER_SECRET_SIGNS_FOR = timedelta(hours=24)
KEPT_DELIVERIES = 1000  # Of those delivered, and as many of those failed.

_threads_lock = threading.Lock()
_threads_taken: Counter[str] = Counter()


def due_webhook_ids(now: datetime) -> list[UUID]:
    """Those in service first, and among them those that have waited longest."""
    due = Delivery.objects.filter(webhook=OuterRef("id"), due_at__lte=now)
    webhooks = Webhook.objects.filter(Exists(due), is_active=True, resume_at__lte=now)
    return list(
        webhooks.order_by("failures", F("attempted_at").asc(nulls_first=True)).values_list("id", flat=True)
    )


def send_due(webhook_id: UUID, *, now: datetime) -> None:
    started = time.monotonic()

    def clock() -> datetime:
        return now + timedelta(seconds=time.monotonic() - started)

    if (delivery := _next_delivery(webhook_id, now)) is None:
        return
    with _share_of_threads(is_failing=delivery.webhook.failures > 0) as is_granted:
        if not is_granted:
            return
        Webhook.objects.filter(id=webhook_id).update(attempted_at=now)
        while delivery is not None:
            with without_connection():
                outcome = _attempt(delivery, clock())
            _record(delivery, outcome, clock())
            delivery = _next_delivery(webhook_id, clock()) if clock() - now < TURN else None
    _trim_history(webhook_id)
    fan_out(Task.PROCESS_WEBHOOK, due_webhook_ids(clock())[:2])  # They may have found no thread.


@contextmanager
def _share_of_threads(*, is_failing: bool) -> Iterator[bool]:
    """Webhooks get a quarter of the slow queue's threads, and those out of service half of that."""
    limits = {"all": settings.SLOW_THREADS // 4} | (
        {"failing": settings.SLOW_THREADS // 8} if is_failing else {}
    )
    with _threads_lock:
        is_granted = all(_threads_taken[share] < max(1, limit) for share, limit in limits.items())
        taken = list(limits) if is_granted else []
        _threads_taken.update(taken)
    try:
        yield is_granted
    finally:
        with _threads_lock:
            _threads_taken.subtract(taken)


def _next_delivery(webhook_id: UUID, now: datetime) -> Delivery | None:
    """With its webhook as it is now, so that an edit counts from the next attempt."""
    due = Delivery.objects.filter(webhook_id=webhook_id, due_at__lte=now).select_related("webhook")
    return due.filter(webhook__is_active=True, webhook__resume_at__lte=now).order_by("due_at").first()


def _attempt(delivery: Delivery, now: datetime) -> Outcome:
    webhook = delivery.webhook
    body = render(delivery.payload, webhook.format)
    try:
        answer = post_json(
            Endpoint.parse(decrypt(webhook.encrypted_url)),
            body,
            headers=signed_headers(str(delivery.event_id), now, body, _secrets(webhook, now)),
            time_limit=TIME_LIMIT,
            choose=partial(permitted_among, allowed=settings.WEBHOOK_NETWORKS),
        )
    except NoAnswer as error:
        return Outcome(None, f"The receiver failed: {error}.")
    except InvalidToken:
        return Outcome(None, "No key of DSTACKD_SECRET_KEY decrypts the webhook's URL and secret.")
    if 200 <= answer.status < 300:
        return Outcome(answer.status)
    remarks = {410: " The webhook is switched off."} | dict.fromkeys(
        range(300, 400), " No redirect is followed."
    )
    error_text = f"The receiver answered with the status {answer.status}.{remarks.get(answer.status, '')}"
    return Outcome(answer.status, error_text, read_retry_after(answer.headers.get("Retry-After", ""), now))


def _secrets(webhook: Webhook, now: datetime) -> list[str]:
    is_rotating = webhook.rotated_at is not None and now < webhook.rotated_at + FORMER_SECRET_SIGNS_FOR
    former = [webhook.encrypted_former_secret] if is_rotating else []
    return [decrypt(secret) for secret in (webhook.encrypted_secret, *former)]


def _record(delivery: Delivery, outcome: Outcome, now: datetime) -> None:
    """Each write is conditional: the URL may have been changed, or the delivery sent again, meanwhile."""
    webhook, attempts = delivery.webhook, delivery.attempts + 1
    pause = decide_retry(outcome, attempts, jitter=random.random())
    ending = DeliveryStatus.FAILED if outcome.error else DeliveryStatus.DELIVERED
    failures = webhook.failures + 1 if outcome.is_outage else 0
    as_attempted = Webhook.objects.filter(id=webhook.id, encrypted_url=webhook.encrypted_url)
    with atomic_changes() as changes:
        if outcome.is_gone and as_attempted.update(is_active=False) and webhook.project:
            changes.record(f"Webhook '{webhook}' is switched off, as its receiver is gone", webhook.project)
        if outcome.error or webhook.error:
            as_attempted.update(
                error=outcome.error, failures=failures, resume_at=now + decide_rest(outcome, failures)
            )
        Delivery.objects.filter(id=delivery.id, due_at=delivery.due_at).update(
            status=DeliveryStatus.PENDING if pause else ending,
            attempts=attempts,
            response_status=outcome.status,
            error=outcome.error,
            attempted_at=now,
            due_at=now + pause if pause else None,
        )


def _trim_history(webhook_id: UUID) -> None:
    for status in (DeliveryStatus.DELIVERED, DeliveryStatus.FAILED):
        finished = Delivery.objects.filter(webhook_id=webhook_id, status=status)
        finished.filter(id__in=finished.order_by("-attempted_at").values("id")[KEPT_DELIVERIES:]).delete()
