from datetime import UTC, datetime, timedelta

import pytest

from fleets.specs.profile import RetrySpec
from runs.decisions.retry import RetryRule, decide_outcome, decide_retry_count, pause_before
from runs.decisions.run_status import Outcome
from runs.statuses import JobReason

START = datetime(2030, 1, 1, tzinfo=UTC)
ON_ERROR = RetrySpec(on_events=["error"])
OUTCOMES = {
    "success is never retried": (JobReason.DONE_BY_RUNNER, True, 0, Outcome.DONE),
    "without retry": (JobReason.EXITED_WITH_ERROR, None, 0, Outcome.FAILED),
    "with retry off": (JobReason.EXITED_WITH_ERROR, False, 0, Outcome.FAILED),
    "all events by default": (JobReason.INTERRUPTED, True, 0, Outcome.TO_RETRY),
    "a listed event": (JobReason.INSTANCE_UNREACHABLE, ON_ERROR, 0, Outcome.TO_RETRY),
    "an unlisted event": (JobReason.NO_CAPACITY, ON_ERROR, 0, Outcome.FAILED),
    "a limit is no failure": (JobReason.MAX_DURATION_EXCEEDED, True, 0, Outcome.FAILED),
    "within the default hour": (JobReason.NO_CAPACITY, True, 3599, Outcome.TO_RETRY),
    "after it": (JobReason.NO_CAPACITY, True, 3600, Outcome.RETRY_EXPIRED),
}
COUNTS = {
    "never placed climbs": (JobReason.NO_CAPACITY, None, 4),
    "a quick crash climbs": (JobReason.EXITED_WITH_ERROR, timedelta(seconds=3), 4),
    "a failure after steady work starts over": (JobReason.EXITED_WITH_ERROR, timedelta(hours=2), 1),
    "an interruption starts over": (JobReason.INTERRUPTED, timedelta(seconds=3), 1),
}


@pytest.mark.parametrize(("reason", "retry", "seconds", "expected"), OUTCOMES.values(), ids=OUTCOMES)
def test_an_ending_is_retried_only_as_the_rule_allows(reason, retry, seconds, expected):
    now = START + timedelta(seconds=seconds)
    assert decide_outcome(reason, RetryRule.of(retry), window_from=START, now=now) is expected


@pytest.mark.parametrize(("reason", "ran_for", "expected"), COUNTS.values(), ids=COUNTS)
def test_only_real_progress_resets_the_ladder(reason, ran_for, expected):
    assert decide_retry_count(3, reason, ran_for=ran_for) == expected


def test_the_ladder_ends_at_ten_minutes():
    assert [pause_before(count).total_seconds() for count in range(1, 9)] == [
        15,
        30,
        60,
        120,
        300,
        600,
        600,
        600,
    ]
