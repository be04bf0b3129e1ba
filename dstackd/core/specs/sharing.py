"""The terms on which people share machines."""

from datetime import UTC, date, datetime, timedelta
from enum import StrEnum

ANY_GPU = "any"  # In a quota, all types together.
HALF_LIFE = timedelta(days=1)
DEFAULT_WARNING_PERCENT = 80  # Of a budget.


class Discipline(StrEnum):
    """What the first run that does not fit does to those behind it."""

    BACKFILL = "backfill"  # It reserves room, which they may use if that cannot delay it.
    GREEDY = "greedy"  # Nothing.
    STRICT = "strict"  # They get none of the hosts that it could use.


def month_of(moment: datetime) -> date:
    """The first day of its month in UTC, which is what a budget is for."""
    return moment.astimezone(UTC).date().replace(day=1)


def decayed(gpu_hours: float, *, age: timedelta) -> float:
    return float(gpu_hours * 0.5 ** max(age / HALF_LIFE, 0))
