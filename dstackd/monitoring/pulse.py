"""Every few seconds a process tells the database that it lives, how it fares, and what it has counted."""

import logging
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple
from uuid import UUID, uuid4

from django.db import Error
from django.db.models.functions import Now
from django.utils import timezone

from dstackd.core.liveness import refresh_connection
from dstackd.monitoring.models import Presence
from dstackd.monitoring.totals import prune_tallies, store_tallies

PULSE_SECONDS = 10.0
TROUBLED_PULSE_SECONDS = 1.0  # So that a start or a recovery shows soon.
FORGOTTEN_AFTER = timedelta(hours=1)

logger = logging.getLogger(__name__)


class Condition(NamedTuple):
    trouble: str = ""
    backlog: int = 0


class _Role(NamedTuple):
    id: UUID
    name: str
    queue: str
    examine: Callable[[], Condition]


class Pulse:
    def __init__(self, *, is_alone: bool) -> None:
        self._has_predecessors = is_alone  # Then every other row is of a process that has ended.
        self._roles: list[_Role] = []
        self._woken = threading.Event()
        self._is_stopping = False
        self._prune_at = time.monotonic() + 60

    def add(self, role: str, examine: Callable[[], Condition] = Condition, *, queue: str = "") -> None:
        self._roles.append(_Role(uuid4(), role, queue, examine))
        self._woken.set()

    def run(self) -> None:
        pause, was_stored = PULSE_SECONDS, True
        while not self._is_stopping:
            self._woken.wait(pause)
            self._woken.clear()
            try:
                refresh_connection()
                pause, was_stored = PULSE_SECONDS if self.report() else TROUBLED_PULSE_SECONDS, True
            except Error as error:
                if was_stored:
                    logger.warning("The pulse waits for the database: %s", str(error).partition("\n")[0])
                pause, was_stored = TROUBLED_PULSE_SECONDS, False
        with suppress(Error):
            store_tallies()
            Presence.objects.filter(id__in=[role.id for role in self._roles]).delete()

    def stop(self) -> None:
        self._is_stopping = True
        self._woken.set()

    def report(self) -> bool:
        """Say whether all is well."""
        if self._has_predecessors:
            Presence.objects.all().delete()
            self._has_predecessors = False
        shared = {"host": socket.gethostname(), "seen_at": Now()}
        rows = [
            Presence(id=role.id, role=role.name, queue=role.queue, **role.examine()._asdict(), **shared)
            for role in self._roles
        ]
        changing = ["host", "trouble", "backlog", "seen_at"]
        Presence.objects.bulk_create(
            rows, update_conflicts=True, unique_fields=["id"], update_fields=changing
        )
        store_tallies()
        if time.monotonic() > self._prune_at:
            self._prune_at = time.monotonic() + FORGOTTEN_AFTER.total_seconds()
            Presence.objects.filter(seen_at__lt=Now() - FORGOTTEN_AFTER).delete()
            prune_tallies(now=timezone.now())
        return not any(row.trouble for row in rows)
