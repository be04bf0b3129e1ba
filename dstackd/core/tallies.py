"""Counters and histograms. Recording only adds to this process's memory, and its pulse stores the sums."""

import threading
import time
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from django.dispatch import Signal

SUM = "sum"

# Sent with `row` and its next `status`, inside a transaction that may yet fail. The sender is the model.
stepping = Signal()


class Cell(NamedTuple):
    metric: str
    labels: tuple[str, ...]
    part: str  # `SUM`, or the upper bound of a bucket, which holds nothing of the buckets below it.


class Amount(NamedTuple):
    value: float
    added_at: float


@dataclass(frozen=True)
class Counter:
    name: str
    description: str
    label_names: tuple[str, ...]

    def add(self, *labels: str) -> None:
        _add({Cell(self.name, labels, SUM): Amount(1, time.time())})


@dataclass(frozen=True)
class Histogram:
    name: str
    description: str
    label_names: tuple[str, ...]
    bounds: tuple[float, ...]

    def observe(self, value: float, *labels: str) -> None:
        place, now = bisect_left(self.bounds, value), time.time()
        bound = str(float(self.bounds[place])) if place < len(self.bounds) else "inf"
        _add(
            {Cell(self.name, labels, bound): Amount(1, now), Cell(self.name, labels, SUM): Amount(value, now)}
        )


LOCK_CONFLICTS = Counter("dstackd_lock_conflicts_total", "Passes that found their lock held.", ("task",))
VERSION_CONFLICTS = Counter(
    "dstackd_version_conflicts_total", "Passes that another writer got ahead of.", ("task",)
)
IDLE_SWEEPS = Counter("dstackd_idle_sweeps_total", "Sweeps that beat found no work for.", ("task",))
TASK_TIMES = Histogram(
    "dstackd_task_duration_seconds",
    "How long Celery tasks ran.",
    ("task", "outcome"),
    (0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 300),
)

_guard = threading.Lock()
_unstored: dict[Cell, Amount] = {}


@contextmanager
def unstored_amounts() -> Iterator[dict[Cell, Amount]]:
    """Hand over what has been recorded. Whatever the block leaves in the dictionary is kept for next time."""
    with _guard:
        taken = _unstored.copy()
        _unstored.clear()
    try:
        yield taken
    finally:
        _add(taken)


def _add(amounts: dict[Cell, Amount]) -> None:
    with _guard:
        for cell, new in amounts.items():
            old = _unstored.get(cell)
            _unstored[cell] = Amount(old.value + new.value, max(old.added_at, new.added_at)) if old else new
