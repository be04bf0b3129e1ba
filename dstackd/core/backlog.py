"""Drops the wake-ups that a worker has answered while they waited.

Each sweep names all work that is due, also what is queued already. A worker that has fallen behind would
otherwise spend ever more of its time on repeats.
"""

import threading
from collections import OrderedDict
from collections.abc import Hashable


class Backlog:
    """Of one queue, whose tasks start in the order of their arrival. Times are on the monotonic clock."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._started_at: OrderedDict[Hashable, float] = OrderedDict()

    def begin(self, work: Hashable, *, received_at: float, now: float) -> bool:
        """Say no if the same work has begun since this wake-up came, and so has seen what it was about."""
        with self._lock:
            while self._started_at and next(iter(self._started_at.values())) <= received_at:
                self._started_at.popitem(last=False)  # All that still waits came later.
            if self._started_at.get(work, received_at) > received_at:
                return False
            self._started_at[work] = now
            return True
