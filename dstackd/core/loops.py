"""The plumbing that every control loop shares."""

import logging
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timedelta
from typing import Protocol
from uuid import UUID

from celery import shared_task
from django.utils import timezone

from dstackd.core.changes import Conflict
from dstackd.core.locks import exclusively
from dstackd.core.nudges import Task, accept_nudge, send_nudges
from dstackd.core.tallies import VERSION_CONFLICTS

ATTEMPTS = 3
OUTAGE = timedelta(minutes=1)  # A pass that comes this late shows that the server was down.

Finder = Callable[..., object]  # A prepared query that takes `now`, or nothing.
FINDERS_BY_SWEEP: dict[str, Sequence[Finder]] = {}

logger = logging.getLogger(__name__)


class Reconciler(Protocol):
    def __call__(self, subject_id: UUID, /, *, now: datetime) -> None:
        """Load, decide, write. Safe to call late, twice or for nothing. May raise `Conflict`."""


def sweep(name: str, *, finds: Sequence[Finder]) -> Callable[[Callable[[], None]], Callable[[], None]]:
    """Declare a task that beat sends only while one of those queries has a row."""
    FINDERS_BY_SWEEP[name] = finds
    return shared_task(name=name)


def fan_out(task: Task, subject_ids: Iterable[UUID]) -> None:
    send_nudges([(task, subject_id) for subject_id in subject_ids])


def answer_nudge(task: Task, subject_id: str, reconcile: Reconciler) -> None:
    """Reconcile one subject under its lock, afresh if another writer got in between."""
    subject = UUID(subject_id)

    def converge() -> None:
        for _ in range(ATTEMPTS):
            try:
                return reconcile(subject, now=timezone.now())
            except Conflict as conflict:
                VERSION_CONFLICTS.add(task.value)
                logger.debug("Another writer came first: %s", conflict)
        return fan_out(task, [subject])

    accept_nudge(task, subject)
    exclusively([(task, subject)], converge)
