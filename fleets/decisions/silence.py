"""How long a host has not answered."""

from datetime import datetime, timedelta

CHECK_INTERVAL = timedelta(seconds=2)
# Checks come with the sweeps. A longer gap between two means that the server was down, not the host.
LONGEST_GAP = timedelta(seconds=20)
UNREACHABLE_AT = 1 / 8  # Of the time after which it loses its jobs.


def decide_silence(
    so_far: timedelta, *, checked_at: datetime, now: datetime, longest_gap: timedelta = LONGEST_GAP
) -> timedelta:
    """Add the time since the last check, as far as the server was there to hear the host."""
    gap = now - checked_at
    return so_far + (gap if timedelta() < gap <= longest_gap else CHECK_INTERVAL)
