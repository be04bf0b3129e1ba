"""Whether a job has left one of its GPUs idle for too long."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import pairwise

MISSED_SAMPLES_FORGIVEN = 2

Reading = tuple[datetime, Sequence[int | None]]  # How busy each GPU was, in percent. None: not known.


def decide_idle_gpu(
    readings: Sequence[Reading], *, below_percent: int, window: timedelta, interval: timedelta, now: datetime
) -> int | None:
    """Return a GPU that stayed below the threshold for the whole window. A gap in its readings spares it."""
    start, longest_gap = now - window, interval * (MISSED_SAMPLES_FORGIVEN + 1.5)
    for gpu in range(min((len(busy) for _, busy in readings), default=0)):
        known = [(at, percent) for at, busy in readings if at >= start and (percent := busy[gpu]) is not None]
        times = [start, *sorted(at for at, _ in known), now]
        is_covered = all(later - earlier <= longest_gap for earlier, later in pairwise(times))
        if is_covered and all(percent < below_percent for _, percent in known):
            return gpu
    return None
