"""Sleeping until a descriptor is ready or a deadline comes. Deadlines are on the monotonic clock."""

from __future__ import annotations

import select
import time
from typing import Mapping

NEVER = float("inf")

_LONGEST_SLEEP_SECONDS = 24 * 3600  # poll() takes its milliseconds in 32 bits.
_CENTURY_SECONDS = 100 * 365 * 24 * 3600


def deadline_in(seconds: float | None) -> float:
    if seconds is None or seconds > _CENTURY_SECONDS:  # JSON integers may not fit in a float.
        return NEVER
    return time.monotonic() + seconds


def is_due(deadline: float) -> bool:
    return time.monotonic() >= deadline


def wait(interests: Mapping[int, int], deadline: float) -> dict[int, int]:
    """Map each descriptor that is ready to its events. May return early, with none."""
    poller = select.poll()
    for fd, events in interests.items():
        poller.register(fd, events)
    seconds = min(max(deadline - time.monotonic(), 0), _LONGEST_SLEEP_SECONDS)
    return dict(poller.poll(seconds * 1000))
