from datetime import UTC, datetime, timedelta
from uuid import UUID

import pytest
from django.db import IntegrityError, connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from dstackd.core.bulk import update_rows
from dstackd.core.changes import Conflict, IllegalStep, atomic_changes
from dstackd.core.models import Event
from dstackd.core.text import MAX_MESSAGE_LENGTH
from fleets.models import Fleet, Instance
from tests.core.racing import at_once

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


@pytest.fixture
def make_fleets(project):
    def make(count, prefix="fleet"):
        return Fleet.objects.bulk_create(
            Fleet(project=project, name=f"{prefix}-{number}", spec={}) for number in range(count)
        )

    return make


@pytest.fixture
def fleet(make_fleets):
    return make_fleets(1, "only")[0]


@pytest.fixture
def make_instances(fleet):
    def make(count, **fields):
        return Instance.objects.bulk_create(
            Instance(project=fleet.project, fleet=fleet, number=number, **fields) for number in range(count)
        )

    return make


def messages():
    events = Event.objects.filter(targets__kind="fleet").order_by("recorded_at")
    return list(events.values_list("message", flat=True))


def stored(*fields):
    return list(Fleet.objects.order_by("name").values_list(*fields))


def terminate(*fleets, why=""):
    with atomic_changes() as changes:
        for fleet in fleets:
            changes.transition(fleet, "terminating", why=why)
            changes.transition(fleet, "terminated")


def test_a_step_that_the_lifecycle_lacks_is_refused(fleet):
    terminate(fleet)
    with pytest.raises(IllegalStep, match="from terminated to active"), atomic_changes() as changes:
        changes.transition(fleet, "active")
    assert stored("status") == [("terminated",)]


def test_a_status_has_no_other_door(fleet):
    with pytest.raises(IllegalStep), atomic_changes() as changes:
        changes.update(fleet, status="terminating")
    with pytest.raises(TypeError, match="atomic_changes"):
        fleet.save()


@pytest.mark.parametrize("count", [1, 3])
def test_one_stale_row_leaves_every_row_and_event_unwritten(make_fleets, count):
    fleets = make_fleets(count)
    with atomic_changes() as changes:
        changes.update(Fleet.objects.get(id=fleets[-1].id))
    before = stored("status", "version")
    with pytest.raises(Conflict):
        terminate(*fleets)
    assert (stored("status", "version"), messages()) == (before, [])


@pytest.mark.django_db(transaction=True)
def test_of_writers_who_loaded_the_same_versions_one_wins_and_none_deadlocks(make_fleets):
    make_fleets(4)

    def writer(order):
        fleets = list(Fleet.objects.order_by(order))

        def write():
            try:
                return terminate(*fleets) or "won"
            except Conflict:
                return "lost"

        return write

    assert sorted(at_once([writer(order) for order in ["id", "-id"] * 3])) == ["lost"] * 5 + ["won"]
    assert len(messages()) == 8


def test_several_steps_cost_one_update_and_each_has_its_event(fleet):
    with CaptureQueriesContext(connection) as queries:
        terminate(fleet, why="asked")
    assert sum(query["sql"].startswith("UPDATE") for query in queries) == 1
    assert stored("status", "version") == [("terminated", 1)]
    assert messages() == [
        "Fleet status changed: active -> terminating (asked)",
        "Fleet status changed: terminating -> terminated",
    ]


@pytest.mark.parametrize("count", [2, 100])
def test_many_rows_cost_a_lock_an_update_and_two_inserts(make_fleets, count):
    fleets = make_fleets(count)
    with CaptureQueriesContext(connection) as queries:
        terminate(*fleets)
    texts = [query["sql"].split(" times: ")[-1] for query in queries]
    verbs = [text.split()[0] for text in texts if "SAVEPOINT" not in text]
    assert verbs == ["SELECT", "UPDATE", "INSERT", "INSERT"]


def test_changes_through_several_copies_of_a_row_add_up(fleet):
    second, third = Fleet.objects.get(), Fleet.objects.get()
    with atomic_changes() as changes:
        changes.update(fleet, is_cluster=True)
        changes.transition(second, "terminating", due_at=NOON)
        changes.transition(third, "terminated")
    assert stored("status", "is_cluster", "due_at", "version") == [("terminated", True, NOON, 1)]
    assert messages()[-1] == "Fleet status changed: terminating -> terminated"


def test_a_stale_copy_does_not_pass_behind_a_fresh_one(fleet):
    stale = Fleet.objects.get()
    terminate(fleet)
    with atomic_changes() as changes:
        changes.update(fleet)
        with pytest.raises(Conflict):
            changes.update(stale, due_at=NOON)


def test_a_failed_insert_takes_back_the_steps_and_their_events(make_fleets):
    fleet, other = make_fleets(2)

    def clash():
        with atomic_changes() as changes:
            changes.transition(fleet, "terminating")
            changes.create(Fleet(project=other.project, name=other.name, spec={}))

    with pytest.raises(IntegrityError):
        clash()
    assert (stored("status"), messages()) == ([("active",)] * 2, [])


def test_a_new_row_may_take_a_name_that_the_same_transaction_vacates(fleet):
    with atomic_changes() as changes:
        changes.create(Fleet(project=fleet.project, name=fleet.name, spec={}))
        changes.transition(fleet, "terminating")
        changes.transition(fleet, "terminated")
    assert sorted(stored("status")) == [("active",), ("terminated",)]


def test_events_keep_their_order_though_the_clock_goes_back(fleet, monkeypatch):
    times = (NOON - timedelta(seconds=number // 2) for number in range(100))
    monkeypatch.setattr(timezone, "now", lambda: next(times))
    with atomic_changes() as changes:
        for number in range(10):
            changes.record(str(number), fleet)
    assert messages() == list("0123456789")
    assert Event.objects.filter(targets__kind="fleet").values("recorded_at").distinct().count() == 10


MESSAGES = {
    "NUL": ("no\0space", "no\\0space"),
    "a lone surrogate": ("caf\udce9", "caf\\udce9"),
    "too long": ("x" * 10**5, "x" * (MAX_MESSAGE_LENGTH - 1) + "…"),
}


@pytest.mark.parametrize(("message", "expected"), MESSAGES.values(), ids=MESSAGES.keys())
def test_any_message_can_be_recorded(fleet, message, expected):
    with atomic_changes() as changes:
        changes.record(message, fleet)
    assert messages() == [expected]


VALUES = {
    "JSON": ("offer_data", [{"a": [1]}, [], "text"]),
    "JSON that only Python takes for equal": ("offer_data", [{"a": 1}, {"a": True}]),
    "JSON and none": ("offer_data", [{"a": 1}, None]),
    "none for all": ("offer_data", [None, None]),
    "times": ("due_at", [NOON, None, NOON + timedelta(microseconds=1)]),
    "durations": ("silent_for", [timedelta(seconds=1.5), None]),
    "ids": ("link_id", [UUID(int=1), None]),
    "flags": ("unreachable", [True, False]),
    "text": ("status_message", ["100%s", "it's", ""]),
    "more than a batch": ("total_blocks", list(range(250))),
}


@pytest.mark.parametrize(("name", "values"), VALUES.values(), ids=VALUES.keys())
def test_each_row_gets_its_own_value(make_instances, name, values):
    rows = make_instances(len(values), offer_data={"old": 1})
    for row, value in zip(rows, values, strict=True):
        setattr(row, name, value)
    update_rows({row: {name} for row in rows})
    assert repr(list(Instance.objects.order_by("number").values_list(name, flat=True))) == repr(values)
    assert Instance.objects.filter(**{f"{name}__isnull": True}).count() == values.count(None)


@pytest.mark.parametrize("name", ["fleet", "fleet_id"])
@pytest.mark.parametrize("choice", [(0, 1), (1, 1)], ids=["differing", "shared"])
def test_each_row_gets_its_own_foreign_key(make_fleets, make_instances, name, choice):
    fleets, rows = make_fleets(2), make_instances(2)
    for row, index in zip(rows, choice, strict=True):
        row.fleet = fleets[index]
    update_rows({row: {name} for row in rows})
    assert [row.fleet for row in Instance.objects.order_by("number")] == [fleets[index] for index in choice]


def test_only_the_named_fields_of_the_given_rows_are_written(make_instances):
    first, second, _ = rows = make_instances(3)
    for row in rows:
        row.hostname, row.total_blocks = "new", 4
    update_rows({first: {"hostname"}, second: {"total_blocks"}})
    written = Instance.objects.order_by("number").values_list("hostname", "total_blocks")
    assert list(written) == [("new", None), ("", 4), ("", None)]
