"""Nudges for work that is due sooner than a sweep would find it. Only hints: due times live in rows."""

import threading
import time
from datetime import datetime, timedelta
from uuid import UUID

from django.utils import timezone

from dstackd.core.nudges import Nudge, Task, send_nudges

HORIZON = timedelta(minutes=10)  # Beyond it, a sweep's delay no longer matters.


def nudge_at(task: Task, subject_id: UUID, moment: datetime) -> None:
    """Replaces this process's earlier alarm for the same task and subject."""
    if (delay := moment - timezone.now()) < HORIZON:
        _clock.set((task, subject_id), time.monotonic() + delay.total_seconds())


def ring_alarms() -> None:
    """Never returns. Each worker gives it a thread."""
    while True:
        send_nudges(_clock.wait_for_due())


class _Clock:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._alarms: dict[Nudge, float] = {}

    def set(self, nudge: Nudge, at: float) -> None:
        with self._changed:
            self._alarms[nudge] = at
            self._changed.notify()

    def wait_for_due(self) -> list[Nudge]:
        with self._changed:
            while not (due := [nudge for nudge, at in self._alarms.items() if at <= time.monotonic()]):
                self._changed.wait(min(self._alarms.values()) - time.monotonic() if self._alarms else None)
            for nudge in due:
                del self._alarms[nudge]
            return due


_clock = _Clock()
