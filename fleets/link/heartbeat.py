"""Keeps the leases of a link that is late. Losing them would add a reconnection of each host to its load."""

import threading
import time
from contextlib import closing, suppress

from django.db import DatabaseError, InterfaceError, connection

from fleets.link.leases import Leases
from fleets.models.machines import LEASE_TTL

LATE_SECONDS = LEASE_TTL.total_seconds() / 2
STUCK_SECONDS = 30  # From then on, another link is the better choice.


def keep_leases(leases: Leases, stopping: threading.Event) -> None:
    while not stopping.wait(LATE_SECONDS / 2):
        with suppress(DatabaseError, InterfaceError), closing(connection):  # It is seldom needed.
            vouch_if_late(leases, now=time.monotonic())


def vouch_if_late(leases: Leases, *, now: float) -> None:
    if LATE_SECONDS < now - leases.renewed_at < STUCK_SECONDS:
        leases.show_life()
