"""What it means that a host does not answer."""

from dataclasses import dataclass
from datetime import datetime, timedelta

CHECK_INTERVAL = timedelta(seconds=2)
# Checks come with the sweeps. A longer gap between two means that the server was down, not the host.
LONGEST_GAP = timedelta(seconds=20)
UNREACHABLE_AFTER = timedelta(seconds=15)
JOBS_LOST_AFTER = timedelta(minutes=2)


@dataclass(frozen=True)
class Silence:
    length: timedelta

    @property
    def makes_unreachable(self) -> bool:
        return self.length >= UNREACHABLE_AFTER

    @property
    def loses_jobs(self) -> bool:
        return self.length >= JOBS_LOST_AFTER


def decide_silence(so_far: timedelta, *, checked_at: datetime, now: datetime) -> Silence:
    """Add the time since the last check, as far as the server was there to hear the host."""
    gap = now - checked_at
    return Silence(so_far + gap if timedelta() < gap <= LONGEST_GAP else so_far + CHECK_INTERVAL)
