import pytest

from runs.decisions.forecast import MAX_STARTS, decide_starts
from tests.runs.decisions.test_rounds import ANN, BOB, CAT, HOUR, NOW, Rack, at_quota, behind_big


def full(hours_left=2, **fields):
    return Rack().hold(8, hours_left=hours_left, **fields)


def hours_until_starts(rack):
    return {name: (start - NOW) / HOUR for name, start in rack.ask_of(decide_starts).items()}


STARTS = {
    "one after the other": (full().ask("a", 8, hours=3).ask("b", 8), {"a": 2, "b": 5}),
    "side by side": (full().ask("a", 4, hours=3).ask("b", 4).ask("c", 4), {"a": 2, "b": 2, "c": 5}),
    "behind one that may never end": (full().ask("a", 8).ask("b", 1), {"a": 2}),
    "no end is known": (full(None).ask("a", 1, hours=1), {}),
    "an overdue job ends now": (full(-1).ask("a", 8, hours=1).ask("b", 8), {"a": 0, "b": 1}),
    "by priority": (full().ask("a", 8, hours=1).ask("b", 8, hours=3, priority=1), {"b": 2, "a": 5}),
    "by shares": (
        Rack().hold(4).hold(4, hours_left=2).ask("a", 4, hours=1).ask("b", 4, hours=3, owner=CAT),
        {"b": 2, "a": 5},
    ),
    "backfill comes before the reserved run": (
        behind_big(4, hours=1).ask("a", 4, hours=1).ask("b", 4, hours=2).ask("long", 4, hours=9),
        {"a": 0, "b": 1, "big": 4, "long": 5},
    ),
    "a quota counts, though hosts are free": (at_quota().ask("other", 8, owner=BOB), {"other": 0, "big": 2}),
    "a victim makes way at once": (full(firm=False).ask("a", 8, hours=1).ask("b", 8), {"a": 0, "b": 1}),
    "all nodes together": (
        Rack(2).hold(8, hours_left=1).hold(1, on=1, hours_left=3).ask("a", 8, nodes=2, hours=1).ask("b", 8),
        {"a": 3, "b": 4},
    ),
    "what nothing fits holds up nobody": (full().ask("huge", 16).ask("a", 8, owner=ANN), {"a": 2}),
    "to the next minute": (full(0.99).ask("a", 8), {"a": 1}),
}


@pytest.mark.parametrize(("rack", "expected"), STARTS.values(), ids=STARTS.keys())
def test_starts_follow_from_time_limits(rack, expected):
    assert hours_until_starts(rack) == expected


def test_only_the_next_to_start_are_told():
    rack = full(1)
    for number in range(MAX_STARTS + 1):
        rack.ask(str(number), 8, hours=1)
    assert hours_until_starts(rack) == {str(number): number + 1 for number in range(MAX_STARTS)}
