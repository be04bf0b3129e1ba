from dataclasses import replace
from uuid import uuid4

import pytest

from backends.market import Market
from fleets.decisions.capacity import imagined_fleet
from fleets.decisions.volumes import VolumeFacts
from runs.decisions.forecast import MAX_STARTS, decide_starts
from tests.backends.test_market import STALLS
from tests.runs.decisions.racks import (
    ANN,
    BOB,
    CAT,
    HOUR,
    LAB,
    NOW,
    Rack,
    at_quota,
    behind_big,
    fleet,
    host,
    used,
    waiting,
)


def full(hours_left=2, **fields):
    return Rack().hold(8, hours_left=hours_left, **fields)


def hours_until_starts(rack, patience=None, supplied=lambda supply: supply):
    """`patience` has the hours for which some may wait."""

    def decide(queue, supplies, standing):
        wait_until = {it.job_id: NOW + (patience or {}).get(it.name, 9999) * HOUR for it in queue}
        return decide_starts(queue, {it: supplied(own) for it, own in supplies.items()}, standing, wait_until)

    return {name: (start - NOW) / HOUR for name, start in rack.ask_of(decide).items()}


def asking(rack, *names, hours=None, **demand):
    for name in names:
        fields = {"run_id": uuid4(), "owner": ANN, "time_limit": hours and hours * HOUR, "may_wait": True}
        rack.queue.append(replace(waiting(**{"resources": {"gpu": 1}} | demand), name=name, **fields))
    return rack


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
    "what is used meanwhile tips the shares": (
        used(full().ask("a", 8, hours=1).ask("b", 8, hours=1).ask("c", 8, hours=3, owner=CAT), {CAT: 12}),
        {"a": 2, "c": 3, "b": 6},
    ),
    "what is spent meanwhile is gone": (
        Rack(price=8)
        .hold(8, hours_left=2)
        .ask("a", 8, hours=1)
        .ask("b", 8, hours=1)
        .limit(LAB, money_left=25),
        {"a": 2},
    ),
    "and so is a user's": (
        Rack(price=8).hold(8, hours_left=2).ask("a", 8, hours=1).limit(ANN, money_left=20),
        {},
    ),
    "a victim goes back ahead of others": (
        full(firm=False).ask("urgent", 8, hours=1).ask("firm", 8, hours=1).ask("spare", 8, firm=False),
        {"urgent": 0, "firm": 1},
    ),
    "as does one that is being stopped": (
        full(firm=False, is_leaving=True, is_requeued=True).ask("a", 8, hours=1).ask("spare", 8, firm=False),
        {"a": 0},
    ),
    "a service keeps its port": (
        asking(Rack().hold(4, hours_left=2).hold(4, hours_left=3), "a", "b", hours=3, port=80),
        {"a": 2, "b": 5},
    ),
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


def test_a_lane_that_is_cut_short_lets_no_other_go_earlier():
    rack = Rack(7)
    for number in range(7):
        rack.hold(8, on=number, hours_left=1)
    asking(rack, *map(str, range(MAX_STARTS + 1)), hours=1).ask("later", 1, owner=BOB)
    assert hours_until_starts(rack) == dict.fromkeys(map(str, range(MAX_STARTS)), 1)


PATIENCE = {
    "it is gone by then": (full().ask("a", 8, hours=3).ask("b", 8), {"a": 1}, {"b": 2}),
    "it lasts": (full().ask("a", 8, hours=3).ask("b", 8), {"a": 2.5}, {"a": 2, "b": 5}),
    "it may not wait": (full().ask("a", 8, hours=3, may_wait=False).ask("b", 8), {"a": 0}, {"b": 2}),
    "its reservation ends with it": (behind_big().ask("small", 1), {"big": 1}, {"small": 1}),
    "it waits for its victims": (full(firm=False).ask("a", 8, may_wait=False), {"a": 0}, {"a": 0}),
    "no end is known": (behind_big(None).ask("small", 1), {}, {}),
}


@pytest.mark.parametrize(("rack", "patience", "expected"), PATIENCE.values(), ids=PATIENCE.keys())
def test_a_run_waits_only_as_long_as_its_retry(rack, patience, expected):
    assert hours_until_starts(rack, patience) == expected


def test_a_port_comes_free_with_the_service_that_has_it():
    rack = asking(Rack().hold(1, hours_left=1).hold(1, hours_left=2, is_service=True), "a", port=80)
    ports = {rack.hosts[0].id: [80]}
    assert hours_until_starts(rack, supplied=lambda it: replace(it, taken_ports=ports)) == {"a": 2}


def with_volume(rack, *, on=None):
    backend, region, _ = rack.hosts[0].offer.place
    volume = VolumeFacts(uuid4(), "data", backend, region, "", instance_id=on and on.id)
    return hours_until_starts(rack, supplied=lambda it: replace(it, volumes={"data": volume}))


def test_a_volume_is_on_one_host_at_a_time():
    rack = Rack(2).hold(8, hours_left=1).hold(8, on=1, hours_left=2)
    asking(rack, "a", "b", hours=3, resources={"gpu": 8}, volumes=[["data"]])
    assert with_volume(rack) == {"a": 1, "b": 4}


def test_a_volume_moves_once_its_host_is_done_with_it():
    rack = asking(Rack(2).hold(1, hours_left=2), "a", volumes=[["data"]], instances=["a-1"])
    assert with_volume(rack, on=rack.hosts[0]) == {"a": 2}


def with_cloud(rack, *others, **growth):
    cloud = fleet(name="cloud", growth=replace(imagined_fleet().growth, **growth))
    return hours_until_starts(
        rack, supplied=lambda it: replace(it, fleets=[*it.fleets, cloud, *others], market=Market(STALLS))
    )


@pytest.mark.parametrize(
    ("growth", "expected"),
    [({"room": 0}, {"a": 2}), ({"room": 1}, {}), ({"room": 0, "coming": (host("cloud-0"),)}, {})],
    ids=["full", "it launches", "one is starting"],
)
def test_a_run_that_gets_a_new_instance_is_not_told_of_the_busy_ones(growth, expected):
    assert with_cloud(asking(full(), "a", resources={}), **growth) == expected


def test_a_run_that_waits_for_a_cloud_is_not_promised_the_local_fleet():
    rack = asking(full(), "a", resources={}, fleets=["cloud", "local"])
    assert with_cloud(rack, fleet(host("local-0")), room=0) == {}
