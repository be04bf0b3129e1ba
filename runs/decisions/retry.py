"""Whether an ended job is tried again, and how soon."""

from datetime import datetime, timedelta

from dstackd.core.specs.base import Spec
from fleets.specs.profile import RetryEvent, RetrySpec
from runs.decisions.run_status import Outcome
from runs.statuses import JobReason

DEFAULT_RETRY_SECONDS = 3600
LADDER = tuple(timedelta(seconds=seconds) for seconds in (15, 30, 60, 120, 300, 600))
WITHOUT_END = timedelta(days=36500)
STEADY_AFTER = timedelta(minutes=5)  # A job that fails sooner than this after its start is crashing.


class RetryRule(Spec):
    on_events: list[RetryEvent]
    duration: int

    @classmethod
    def of(cls, retry: RetrySpec | bool | None) -> "RetryRule | None":
        if not retry:
            return None
        given = RetrySpec() if retry is True else retry
        duration = DEFAULT_RETRY_SECONDS if given.duration is None else given.duration
        return cls(on_events=given.on_events or list(RetryEvent), duration=duration)


def decide_outcome(
    reason: JobReason, rule: RetryRule | None, *, window_from: datetime, now: datetime
) -> Outcome:
    if reason is JobReason.DONE_BY_RUNNER:
        return Outcome.DONE
    if rule is None or reason.retry_event not in rule.on_events:
        return Outcome.FAILED
    return Outcome.TO_RETRY if now < window_from + timedelta(seconds=rule.duration) else Outcome.RETRY_EXPIRED


def decide_wait_until(rule: RetryRule | None, *, window_from: datetime) -> datetime:
    """How long a submission may wait for room. It gets one try in any case."""
    queues = rule is not None and RetryEvent.NO_CAPACITY in rule.on_events
    return window_from + timedelta(seconds=rule.duration if rule and queues else 0)


def decide_retry_count(previous: int, reason: JobReason, *, ran_for: timedelta | None) -> int:
    """Count this retry among those in a row. `ran_for` is None if the job never got an instance."""
    if ran_for is None or (reason.retry_event is RetryEvent.ERROR and ran_for < STEADY_AFTER):
        return previous + 1
    return 1


def pause_before(retry_count: int) -> timedelta:
    return LADDER[min(retry_count, len(LADDER)) - 1]
