"""Beat's timetable: django-celery-beat's scheduler, which here sends no sweep that would find nothing."""

import math
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any

from celery import Celery
from celery.schedules import schedstate, schedule
from django.utils import timezone
from django_celery_beat.models import PeriodicTask
from django_celery_beat.schedulers import DatabaseScheduler, ModelEntry

from dstackd.core.liveness import refresh_connection
from dstackd.core.tallies import IDLE_SWEEPS
from dstackd.monitoring.looks import Look, take_look

EDITS_SECONDS = 4.0  # Between looks for an edit of the schedule. Celery would look before each sweep.
SHARED_LOOK_SECONDS = 0.5  # For which a look serves the sweeps that are due together.


class _Multiples(schedule):
    """Due at each multiple of its interval, so that sweeps of 5, 10 and 15 s never drift apart."""

    def is_due(self, last_run_at: datetime) -> schedstate:
        now, step = timezone.now().timestamp(), self.seconds
        return schedstate(now // step > last_run_at.timestamp() // step, step - now % step)


class _Entry(ModelEntry):  # type: ignore[misc]  # It has no stubs.
    schedule: Any

    def __init__(self, model: PeriodicTask, app: Celery | None = None) -> None:
        super().__init__(model, app)
        if model.interval_id:
            self.schedule = _Multiples(self.schedule.run_every)


class Timetable(DatabaseScheduler):  # type: ignore[misc]  # It has no stubs.
    Entry = _Entry
    producer = None  # The app's own fails at once when the broker is away. This one would wait for ever.

    _last_timestamp: datetime | None

    def __init__(self, app: Celery, *, send: Callable[["Timetable", Any], None]) -> None:
        self._look, self._looked_at = Look(), -math.inf
        self._has_sent = False
        super().__init__(app)
        self._finalize.cancel()  # It would keep the timetable of each earlier lead in memory.
        self._send = send

    def adjust(self, seconds: float | None) -> float | None:
        """Celery's would wake 10 ms early, and spin until the sweep is due."""
        return seconds

    def schedule_changed(self) -> bool:
        seen, self._last_timestamp = self._last_timestamp, self._look_within(EDITS_SECONDS).edited_at
        return seen != self._last_timestamp

    def tick(self) -> float:
        """A sweep that was sent by a clock that was ahead would otherwise wait until that time had come."""
        now = timezone.now()
        for entry in self._schedule.values():
            if entry.model.last_run_at > now:  # The entry's own is as of its loading.
                entry.last_run_at = entry.model.last_run_at = now
                self._heap = None
        pause: float = super().tick()
        return pause

    def apply_entry(self, entry: Any, producer: None = None) -> None:
        """The first one is sent in any case, which shows whether this beat reaches the broker."""
        if self._has_sent and entry.task in self._look_within(SHARED_LOOK_SECONDS).idle_sweeps:
            IDLE_SWEEPS.add(entry.task)
        else:
            self._send(self, entry)
            self._has_sent = True

    def sync(self) -> None:
        """One write, where the library would make two queries for each sweep."""
        ran = [self._schedule[name].model for name in self._dirty if name in self._schedule]
        PeriodicTask.objects.bulk_update(ran, ["last_run_at", "total_run_count"])
        self._dirty.clear()

    def _look_within(self, seconds: float) -> Look:
        if time.monotonic() - self._looked_at >= seconds:
            refresh_connection()
            self._look, self._looked_at = take_look(), time.monotonic()
        return self._look
