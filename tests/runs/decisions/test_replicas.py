from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runs.decisions.replicas import Phase, Replica, decide_replicas
from runs.decisions.scaling import Count, decide_count
from runs.specs.replica_groups import ReplicaGroup

NOW = datetime(2026, 1, 1, tzinfo=UTC)
LONG_AGO = NOW - timedelta(days=1)


def replicas(text, group="a"):
    """`-` before a phase marks an old version."""
    words = enumerate(text.split())
    return [
        Replica(num, group, Phase[word.lstrip("-").upper()], not word.startswith("-")) for num, word in words
    ]


CASES = {
    "scale up": (3, "registered", [], 2),
    "the least advanced go first": (2, "submitted registered running provisioning registered", [0, 3, 2], 0),
    "then the highest number": (1, "registered registered registered", [2, 1], 0),
    "out-of-date ones go before those": (2, "-registered registered registered", [0], 0),
    "one extra": (3, "-registered -registered -registered", [], 1),
    "the extra is not ready": (1, "-registered running", [], 0),
    "the extra is registered": (2, "-registered -registered registered", [1], 0),
    "one that drains is alive": (2, "-registered -leaving registered", [], 0),
    "old ones that do not serve": (2, "-running -registered -submitted", [2, 0], 0),
    "a retry is not doubled": (2, "registered ended", [], 0),
    "to zero": (0, "-registered running", [0, 1], 0),
}


@pytest.mark.parametrize(("wanted", "text", "stopped", "started"), CASES.values(), ids=CASES.keys())
def test_steps(wanted, text, stopped, started):
    steps = decide_replicas({"a": wanted}, replicas(text))
    assert (steps.stop, steps.start.get("a", 0)) == (stopped, started)


def test_a_removed_group_serves_until_the_others_can():
    old = replicas("-registered -running", "old")
    assert decide_replicas({"a": 1}, [*old, Replica(2, "a", Phase.RUNNING)]).stop == [1]
    assert decide_replicas({"a": 1}, [*old, Replica(2, "a", Phase.REGISTERED)]).stop == [0, 1]


@given(st.integers(1, 5), st.randoms(use_true_random=False))
def test_a_rollout_in_any_order_keeps_its_count_with_one_extra_at_most_and_ends(wanted, random):
    alive = {replica.num: replica for replica in replicas("-registered " * wanted)}
    numbers = count(wanted)
    while True:
        steps = decide_replicas({"a": wanted}, list(alive.values()))
        alive |= {num: replace(alive[num], phase=Phase.LEAVING) for num in steps.stop}
        alive |= {
            (num := next(numbers)): Replica(num, "a", Phase.SUBMITTED) for _ in range(steps.start.get("a", 0))
        }
        assert sum(replica.phase is Phase.REGISTERED for replica in alive.values()) >= wanted
        assert len(alive) <= wanted + 1
        if not (moving := [replica for replica in alive.values() if replica.phase is not Phase.REGISTERED]):
            break
        mover = alive.pop(random.choice(moving).num)
        if mover.phase is not Phase.LEAVING:
            alive[mover.num] = replace(mover, phase=Phase(mover.phase + 1))
    assert [replica.is_current for replica in alive.values()] == [True] * wanted


COUNTS = {
    "rounded up": (1, 600, 601, 2),
    "exactly the target": (2, 600, 600, 1),
    "kept in the range": (1, 600, 10**6, 4),
    "up waits for its delay": (1, 299, 10**6, 1),
    "down waits for its own": (2, 599, None, 2),
    "from zero at once": (0, 0, 1, 1),
    "a request that waits keeps one": (1, 600, 0, 1),
    "to zero": (1, 600, None, 0),
}


@pytest.mark.parametrize(("last", "seconds_ago", "requests", "wanted"), COUNTS.values(), ids=COUNTS.keys())
def test_the_count_follows_the_requests(last, seconds_ago, requests, wanted):
    group = ReplicaGroup(replicas="0..4", scaling={"metric": "rps", "target": 10})
    before = Count(last, NOW - timedelta(seconds=seconds_ago), LONG_AGO)
    assert decide_count(group, before, requests, now=NOW) == (
        before if wanted == last else Count(wanted, NOW, LONG_AGO)
    )


def test_a_new_range_applies_at_once_and_is_no_scaling():
    before = Count(4, NOW - timedelta(seconds=1))
    assert decide_count(ReplicaGroup(replicas=2), before, None, now=NOW) == Count(2, before.scaled_at)
