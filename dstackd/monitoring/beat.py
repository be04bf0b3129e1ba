"""Beat. Any number may run: the one that holds the lease sends the sweeps, and the others stand by.

The lease is a row, so that it outlasts Redis. It only saves effort, since a doubled sweep is harmless.
"""

import logging
import math
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any
from uuid import uuid4

from celery import Celery
from django.db import Error, connection
from django.db.models import Q
from django.db.models.functions import Now

from dstackd.monitoring.models import SILENCE_LIMIT, BeatLease
from dstackd.monitoring.pulse import Condition
from dstackd.monitoring.timetable import Timetable

LEASE_TTL = timedelta(seconds=7)
RENEWAL_SECONDS = 5.0
STANDBY_SECONDS = 1.0
RETRY_SECONDS = 2.0  # Longer than that, so that a beat that stands by gets its chance.

logger = logging.getLogger(__name__)


class Lease:
    def __init__(self) -> None:
        self._holder = uuid4()
        self._renewed_at = -math.inf

    @property
    def renewal_at(self) -> float:
        """On the monotonic clock."""
        return self._renewed_at + RENEWAL_SECONDS

    def hold(self) -> bool:
        """Take or keep it. Each write is one statement, so that a frozen beat holds no lock on the row."""
        asked_at = time.monotonic()
        if asked_at < self.renewal_at:
            return True
        is_open = Q(holder=self._holder) | Q(holder=None) | Q(renewed_at__lt=Now() - LEASE_TTL)
        if BeatLease.objects.filter(is_open).update(holder=self._holder, renewed_at=Now()):
            self._renewed_at = asked_at
            return self.hold() if time.monotonic() - asked_at > LEASE_TTL.total_seconds() else True
        if not BeatLease.objects.exists():
            BeatLease.objects.bulk_create([BeatLease(id=1, renewed_at=Now())], ignore_conflicts=True)
            return self.hold()
        return False

    def give_up(self) -> None:
        self._renewed_at = -math.inf
        with suppress(Error):
            BeatLease.objects.filter(holder=self._holder).update(holder=None)


class Beat:
    def __init__(self, app: Celery, *, is_alone: bool) -> None:
        self._app = app
        self._lease = None if is_alone else Lease()
        self._stopping = threading.Event()
        self._trouble = ""
        self._passed_at = time.monotonic()

    def run(self) -> None:
        while not self._stopping.is_set():
            try:
                self._stand_by()
                self._lead()
            except Exception as error:  # noqa: BLE001  # The database or the broker is away.
                logger.warning("Beat starts over: %s", str(error).partition("\n")[0])
                self._trouble = "cannot send sweeps, as its log explains"
                connection.close()
            if self._lease:
                self._lease.give_up()  # Another beat may reach what this one cannot.
            self._stopping.wait(RETRY_SECONDS)

    def stop(self) -> None:
        self._stopping.set()

    def examine(self) -> Condition:
        is_stuck = time.monotonic() - self._passed_at > SILENCE_LIMIT.total_seconds()
        return Condition(self._trouble or ("is stuck" if is_stuck else ""))

    def _may_send(self) -> bool:
        is_leading = not self._stopping.is_set() and (self._lease is None or self._lease.hold())
        self._passed_at = time.monotonic()
        return is_leading

    def _stand_by(self) -> None:
        if self._may_send() or self._stopping.is_set():
            return
        logger.info("Another beat sends the sweeps, so this one stands by")
        self._trouble = ""
        while not self._stopping.wait(STANDBY_SECONDS):
            if self._may_send():
                logger.info("This beat takes over")
                return

    def _lead(self) -> None:
        timetable = Timetable(self._app, send=self._send)
        tick_at = 0.0
        while self._may_send():
            if time.monotonic() >= tick_at:
                tick_at = timetable.tick() + time.monotonic()
            wake_at = min(tick_at, self._lease.renewal_at) if self._lease else tick_at
            self._stopping.wait(wake_at - time.monotonic())

    def _send(self, timetable: Timetable, entry: Any) -> None:
        if self._may_send():  # Asked again, as the process may have been frozen since the tick began.
            timetable.apply_async(entry, advance=False)
            self._trouble = ""
