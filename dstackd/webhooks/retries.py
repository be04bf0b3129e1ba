"""What an attempt's outcome means for its delivery, and for its webhook's other deliveries."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime

# Ten attempts in about three days.
PAUSES = [timedelta(seconds=5), *(timedelta(minutes=it) for it in (1, 5, 30, 120, 300, 600, 1200, 2160))]
LONGEST_REST = timedelta(minutes=5)
LONGEST_RETRY_AFTER = timedelta(hours=1)


@dataclass(frozen=True)
class Outcome:
    status: int | None  # None: there was no answer.
    error: str = ""
    retry_after: timedelta = timedelta()

    @property
    def is_gone(self) -> bool:
        return self.status == 410

    @property
    def is_outage(self) -> bool:
        """Another message would fare no better. After any other error, the next is sent at once."""
        return self.status in (None, 429, 502, 503, 504)


def decide_retry(outcome: Outcome, attempts: int, *, jitter: float) -> timedelta | None:
    """The pause before this delivery's next attempt, if it has one. `jitter` is from 0 to 1."""
    if not outcome.error or outcome.is_gone or attempts > len(PAUSES):
        return None
    return max(PAUSES[attempts - 1] * (1 + jitter / 5), outcome.retry_after)


def decide_rest(outcome: Outcome, failures: int) -> timedelta:
    """How long the receiver is left alone, after so many outages in a row."""
    if not outcome.is_outage:
        return timedelta()
    return outcome.retry_after or min(PAUSES[0] * (1 << min(failures - 1, 10)), LONGEST_REST)


def read_retry_after(header: str, now: datetime) -> timedelta:
    """Seconds or a date. Anything else counts as no wish."""
    try:
        if header.strip().isdecimal():
            wish = timedelta(seconds=min(int(header), LONGEST_RETRY_AFTER.total_seconds()))
        else:
            moment = parsedate_to_datetime(header)
            wish = moment.replace(tzinfo=moment.tzinfo or UTC) - now
    except (ValueError, OverflowError):
        return timedelta()
    return min(max(wish, timedelta()), LONGEST_RETRY_AFTER)
