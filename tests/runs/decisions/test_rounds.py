"""The pass on hosts of 8 GPUs, one for each block."""

from uuid import uuid4

import pytest

from dstackd.core.specs.sharing import Discipline
from fleets.decisions.capacity import DETACHING
from runs.decisions.rounds import MAX_PREEMPTING
from runs.decisions.seats import Outlook
from runs.decisions.standing import Owner
from tests.runs.decisions.racks import ANN, BOB, CAT, LAB, WEB, Rack, at_quota, behind_big, used


def contest(**second):
    """Room for four, and two who each want it all."""
    rack = Rack().hold(4, owner=Owner(uuid4()))
    for name, fields in ("a", {}), ("b", second):
        for _ in range(4):
            rack.ask(name + str(len(rack.queue)), 1, **fields)
    return rack


PLACED = {
    "no limit could delay the first": (behind_big().ask("small", 1), ""),
    "nor too long a limit": (behind_big().ask("long", 1, hours=3).ask("short", 1, hours=2), "short"),
    "no end is known, so none is in time": (behind_big(None).ask("short", 1, hours=1), ""),
    "what can be preempted backfills": (behind_big(None).ask("spare", 1, firm=False), "spare"),
    "unless the first could not preempt it": (behind_big(firm=False).ask("spare", 1, firm=False), ""),
    "blocks that the first will not need": (
        Rack().hold(3, hours_left=1).hold(2, hours_left=9).ask("big", 5).ask("a", 1).ask("b", 1),
        "a",
    ),
    "one that cannot wait reserves nothing": (behind_big(may_wait=False).ask("small", 1), "small"),
    "nor one that a service is in the way of": (
        Rack().hold(1, is_service=True).ask("big", 8).ask("a", 1),
        "a",
    ),
    "greedy": (behind_big().ask("small", 1).limit(LAB, discipline=Discipline.GREEDY), "small"),
    "strict": (behind_big().ask("short", 1, hours=1).limit(LAB, discipline=Discipline.STRICT), ""),
    "a higher priority passes the reservation": (behind_big().ask("urgent", 1, priority=1), "urgent"),
    "only the host that is free first is reserved": (
        Rack(2).hold(1, hours_left=9).hold(7, on=1, hours_left=1).ask("big", 8).ask("a", 7).ask("b", 1),
        "a",
    ),
    "who wants other hosts reserves too": (
        Rack(2).hold(4).hold(4, on=1).ask("x", 8, only=["a-0"]).ask("y", 8, only=["a-1"]).ask("small", 1),
        "",
    ),
    "and so does one that can use more hosts": (
        Rack(2).hold(4).hold(4, on=1).ask("x", 8, only=["a-0"]).ask("y", 8).ask("small", 1),
        "",
    ),
    "but not the second in line": (Rack(2).hold(4).hold(4, on=1).ask("x", 8).ask("y", 8).ask("a", 1), "a"),
    "a reservation outlasts a preemption elsewhere": (
        Rack(2).hold(6).hold(8, on=1, firm=False).ask("urgent", 8, priority=1).ask("big", 8).ask("small", 1),
        "",
    ),
    "nodes are reserved together": (Rack(2).hold(1, hours_left=1).ask("big", 8, nodes=2).ask("a", 8), ""),
    "users go by age unless the project shares fairly": (contest(owner=BOB), "a0 a1 a2 a3"),
    "then they take turns": (contest(owner=BOB).limit(LAB, shares_fairly=True), "a0 b4 a1 b5"),
    "projects always do": (contest(owner=CAT), "a0 b4 a1 b5"),
    "by weight": (contest(owner=CAT).limit(WEB, weight=3), "a0 b4 b5 b6"),
    "and by past use": (used(contest(owner=CAT), {BOB: 2.5}), "b4 b5 b6 a0"),
    "priority comes before shares": (used(contest(owner=CAT, priority=1), {CAT: 99}), "b4 b5 b6 b7"),
    "a reservation outlasts a change of shares": (
        used(behind_big(is_reserving=True).ask("small", 1, owner=CAT), {ANN: 99}),
        "",
    ),
    "a user's GPUs": (contest(owner=BOB).limit(ANN, max_gpus={"h100": 1}), "a0 b4 b5 b6"),
    "a project's GPUs of any type": (contest(owner=BOB).limit(LAB, max_gpus={"any": 2}), "a0 a1"),
    "a quota of another type": (contest().limit(LAB, max_gpus={"a100": 0}), "a0 a1 a2 a3"),
    "a quota counts all nodes": (Rack(2).ask("big", 8, nodes=2).limit(LAB, max_gpus={"any": 15}), ""),
    "active runs": (Rack().hold(1).ask("a", 1).ask("b", 1).limit(ANN, max_active_runs=2), "a"),
    "instances": (Rack(2).hold(7).ask("a", 2, may_wait=False).ask("b", 1).limit(LAB, max_instances=1), "b"),
    "who is over quota reserves nothing": (
        behind_big().ask("small", 1, owner=BOB).limit(ANN, max_gpus={"any": 8}),
        "small",
    ),
    "a quota is kept for its first run": (at_quota().ask("small", 1).ask("other", 1, owner=BOB), "other"),
    "also a project's": (at_quota(LAB).ask("small", 1, owner=BOB).ask("other", 1, owner=CAT), "other"),
    "but not that for one at its user's limit": (
        at_quota().limit(LAB, max_gpus={"h100": 8}).ask("other", 1, owner=BOB),
        "other",
    ),
    "what ends in time may use it": (at_quota().ask("long", 1, hours=3).ask("short", 1, hours=2), "short"),
    "and what borrows": (at_quota(LAB, may_borrow=True).ask("a", 1).ask("spare", 1, firm=False), "spare"),
    "nothing is in time if no end is known": (at_quota(hours_left=None).ask("short", 1, hours=1), ""),
    "a greedy project keeps none": (at_quota(LAB, discipline=Discipline.GREEDY).ask("small", 1), "small"),
    "none is kept behind a service": (
        Rack(2).hold(1, is_service=True).ask("big", 8).ask("a", 1).limit(ANN, max_gpus={"any": 8}),
        "a",
    ),
    "nor for one that lacks money too": (
        Rack(2, price=8).hold(1).ask("big", 8).ask("a", 1).limit(ANN, max_gpus={"any": 8}, money_left=3),
        "a",
    ),
    "who reserves blocks keeps the quota for them": (
        Rack(2)
        .hold(4, owner=BOB, hours_left=1)
        .hold(4, on=1, owner=BOB)
        .ask("big", 8)
        .ask("a", 1)
        .ask("b", 1)
        .limit(ANN, max_gpus={"any": 9}),
        "a",
    ),
    "at its limit of instances it reserves on them": (
        behind_big().ask("small", 1).limit(LAB, max_instances=1),
        "",
    ),
    "a budget counts what running jobs will yet cost": (
        Rack(price=8)
        .hold(1, hours_left=6)
        .ask("a", 1, hours=5)
        .ask("b", 1, hours=3)
        .ask("c", 1, hours=2)
        .limit(LAB, money_left=10),
        "b",
    ),
    "a free host needs no budget": (Rack().ask("a", 1).limit(LAB, money_left=0), "a"),
}


@pytest.mark.parametrize(("rack", "expected"), PLACED.values(), ids=PLACED)
def test_who_starts(rack, expected):
    assert rack.placed() == expected


def lending(*, may_borrow=True):
    return Rack().limit(LAB, max_gpus={"any": 2}, may_borrow=may_borrow).limit(WEB, max_gpus={"any": 4})


BORROWED = {
    "idle quota, and no more": (lending().ask("a", 4, firm=False).ask("b", 3, firm=False), "a"),
    "not without leave": (lending(may_borrow=False).ask("a", 3, firm=False), ""),
    "not by a firm run": (lending().ask("a", 3), ""),
    "not what its owner wants": (lending().ask("a", 3, firm=False, priority=9).ask("b", 4, owner=CAT), "b"),
    "never a user's quota": (lending().limit(ANN, max_gpus={"any": 2}).ask("a", 3, firm=False), ""),
    "and it keeps no firm run from its own": (lending().hold(6, firm=False).ask("a", 2), "a"),
}


@pytest.mark.parametrize(("rack", "expected"), BORROWED.values(), ids=BORROWED)
def test_what_is_borrowed(rack, expected):
    assert rack.placed() == expected


def spares(*sizes, **fields):
    rack = Rack(2).hold(8, on=1)
    for name, gpus, age in sizes:
        rack.hold(gpus, name=name, age=age, firm=False, **fields)
    return rack


VICTIMS = {
    "the least work lost": (spares(("old", 4, 9), ("new", 4, 1)).ask("x", 4), "new"),
    "two small for one large": (spares(("big", 4, 9), ("a", 2, 1), ("b", 2, 2)).ask("x", 3), "a b"),
    "not the cheapest first": (spares(("tiny", 1, 1), ("mid", 3, 2), ("big", 4, 9)).ask("x", 3), "mid"),
    "free blocks count": (spares(("a", 2, 1), ("b", 4, 1)).ask("x", 4), "a"),
    "nobody, if that makes no room": (spares(("a", 7, 1)).hold(1).ask("x", 8), ""),
    "nor for an equal": (spares(("a", 8, 1)).ask("x", 1, firm=False), ""),
    "nor for a lower priority": (spares(("a", 8, 1), priority=1).ask("x", 1), ""),
    "but for a higher": (spares(("a", 8, 1)).ask("x", 1, firm=False, priority=1), "a"),
    "nobody for one over quota": (
        spares(("a", 8, 1)).ask("x", 1, owner=BOB).limit(BOB, max_active_runs=0),
        "",
    ),
    "nobody more while one is leaving": (
        spares(("a", 4, 1)).hold(4, firm=False, is_leaving=True, is_requeued=True).ask("x", 4),
        "",
    ),
    "or detaches its volumes": (
        Rack(2)
        .hold(8, is_leaving=True, is_requeued=True)
        .trouble(DETACHING)
        .hold(8, on=1, name="a", firm=False)
        .ask("x", 8),
        "",
    ),
    "but a drained host makes no room": (
        Rack(2)
        .hold(8, is_leaving=True, is_requeued=True)
        .trouble("is cordoned")
        .hold(8, on=1, name="a", firm=False)
        .ask("x", 8),
        "a",
    ),
    "a job that ends by itself serves one": (
        spares(("a", 4, 1)).hold(4, is_leaving=True).ask("x", 4).ask("y", 4),
        "a",
    ),
    "nobody in a fleet that a service's other group cannot use": (
        spares(("a", 8, 1)).in_fleets_of(1).serve({}, {"instances": ["a-1"]}),
        "",
    ),
    "nor in a second fleet for one service": (
        Rack(2).in_fleets_of(1).hold(8, name="a", firm=False).hold(8, on=1, firm=False, age=2).serve({}, {}),
        "a",
    ),
    "one victim serves two": (spares(("a", 4, 1), ("b", 4, 9)).ask("x", 2).ask("y", 2), "a"),
    "and each that needs more gets its own": (
        spares(("a", 4, 1), ("b", 4, 9)).ask("x", 4).ask("y", 4),
        "a b",
    ),
    "a run on two hosts is paid for once": (
        Rack(3)
        .hold(8, name="pair", firm=False, age=2)
        .hold(8, on=1, name="pair", firm=False, age=2)
        .hold(8, on=2, name="one", firm=False, age=5)
        .ask("x", 8, nodes=2),
        "pair",
    ),
    "an owner takes back what was borrowed, whatever its priority": (
        lending()
        .hold(2, name="own", firm=False, priority=9, age=2)
        .hold(4, name="lent", firm=False, priority=9, age=1)
        .ask("x", 4, owner=CAT),
        "lent",
    ),
}


@pytest.mark.parametrize(("rack", "expected"), VICTIMS.values(), ids=VICTIMS)
def test_who_is_preempted(rack, expected):
    assert rack.victims() == expected


def test_a_run_that_could_preempt_waits_for_a_job_that_is_ending_even_if_it_may_not_wait():
    def outlook(rack):
        return rack.hold(4, is_leaving=True).ask("x", 4, may_wait=False).decide()["x"].outlook

    assert outlook(spares(("a", 4, 1))) is Outlook.STARTING
    assert outlook(spares(("a", 4, 1), priority=1)) is Outlook.BUSY


def test_a_run_that_may_not_wait_waits_for_its_turn_to_preempt():
    rack = Rack(MAX_PREEMPTING + 1)
    for number in range(len(rack.hosts)):
        rack.hold(8, on=number, firm=False).ask(f"x{number}", 8, may_wait=False)
    outlooks = [it.outlook for it in rack.decide().values()]
    assert outlooks == [Outlook.STARTING] * MAX_PREEMPTING + [Outlook.SOON]


def test_no_way_past_a_reservation_is_told_if_it_would_not_be_enough():
    rack = Rack(3).hold(8, hours_left=1).hold(8, on=1).ask("first", 8, nodes=2).ask("x", "4..", nodes=2)
    assert rack.decide()["x"].message == "No fleet has 2 matching instances free"


TOLD = {
    "the first, when it starts": (behind_big(), "on a-0, and should be free by 2026-03-10 14:00 UTC"),
    "or why nobody knows": (behind_big(None), "on a-0, where a job has no `max_duration`"),
    "the next, how to backfill": (
        behind_big().ask("small", 1),
        "reserved for run big. It could start now with `max_duration` and `stop_duration` that end by "
        "2026-03-10 14:00 UTC, or with the tag `dstackd-preemptible`",
    ),
    "no other project's names": (
        behind_big(is_reserving=True).ask("x", 1, owner=CAT),
        "for another project.",
    ),
    "fewer GPUs": (Rack().hold(5).ask("x", 4, may_wait=False), "busy. There is room now for `gpu: 3`"),
    "fewer nodes": (Rack(2).hold(1).ask("x", 8, nodes=2, may_wait=False), "room now for `nodes: 1`"),
    "the quota, also when busy": (
        Rack().hold(8).ask("x", 1).limit(ANN, max_gpus={"h100": 8}),
        "The quota of them for H100 GPUs, 8, has too few left",
    ),
    "who keeps a quota": (
        at_quota(),
        "kept for it as they come free, and enough should be free by 2026-03-10 14:00",
    ),
    "and the next": (at_quota().ask("x", 1), "The quota of them for H100 GPUs, 8, is kept for run big"),
    "the budget": (Rack(price=8).ask("x", 1).limit(LAB, money_left=0.5), "monthly budget of them"),
}


@pytest.mark.parametrize(("rack", "expected"), TOLD.values(), ids=TOLD)
def test_what_the_last_in_the_queue_is_told(rack, expected):
    assert expected in rack.decide()[rack.queue[-1].name].message
