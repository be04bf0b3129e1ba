from datetime import UTC, datetime, timedelta
from inspect import signature

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone
from django_celery_beat.models import PeriodicTask, PeriodicTasks

from dstackd.celery import app, create_app
from dstackd.monitoring import timetable
from dstackd.monitoring.health import check_loops
from dstackd.monitoring.looks import finders_by_sweep, take_look
from dstackd.monitoring.timetable import Timetable
from dstackd.monitoring.totals import store_tallies
from dstackd.schedule import SWEEP_SECONDS, add_missing_sweeps
from fleets.models import Allocation, Fleet
from tests.support.estate import Estate

pytestmark = pytest.mark.django_db(transaction=True)

NEVER = 3600
FREQUENT = {sweep for sweep, seconds in SWEEP_SECONDS.items() if seconds < 60}
SELDOM = SWEEP_SECONDS.keys() - FREQUENT


@pytest.fixture(autouse=True)
def overdue_sweeps(monkeypatch):
    monkeypatch.setattr(timetable, "EDITS_SECONDS", NEVER)
    monkeypatch.setattr(timetable, "SHARED_LOOK_SECONDS", NEVER)
    add_missing_sweeps()
    PeriodicTask.objects.update(last_run_at=timezone.now() - timedelta(days=1))


@pytest.fixture
def set_clock(monkeypatch):
    return lambda moment: monkeypatch.setattr(timezone, "now", lambda: moment)


def start(sent):
    return Timetable(create_app(), send=lambda _, entry: sent.append(entry.task))


def go_round(table):
    for _ in SWEEP_SECONDS:
        table.tick()


def sweeps_with_work():
    return FREQUENT - take_look().idle_sweeps


def test_a_round_takes_one_query_and_sends_only_the_first_sweep_and_those_with_work(
    project, django_assert_num_queries
):
    Estate(project).add_host()  # No link holds it.
    with CaptureQueriesContext(connection) as loading:
        table = start(sent := [])
    with django_assert_num_queries(0):
        go_round(table)

    assert sum("fleets_volume" in query["sql"] for query in loading) == 1
    assert set(sent) == {sent[0], "process_instances", *SELDOM}


def test_the_first_sweep_is_sent_though_it_is_idle():
    PeriodicTask.objects.filter(task__in=SELDOM).delete()
    go_round(start(sent := []))
    assert len(sent) == 1


def test_an_idle_sweep_counts_as_done():
    go_round(start(sent := []))
    store_tallies()
    assert {check.name for check in check_loops() if check.is_ok} >= FREQUENT - set(sent)
    assert not any(check.is_ok for check in check_loops() if check.name == "record_usage")


def test_a_look_follows_a_run_from_the_queue_to_its_end(project, api):
    estate = Estate(project)
    estate.add_host()
    before = sweeps_with_work()
    run = api.submit("true")
    assert sweeps_with_work() >= {"process_submitted_jobs", "forecast_starts"}
    estate.start(run)
    assert sweeps_with_work() == before
    Allocation.objects.update(ending="exited", exit_status=0)
    assert sweeps_with_work() == before | {"process_runs"}


def test_a_beat_whose_clock_is_behind_holds_no_work_back(project, set_clock):
    Estate(project).add_host()
    Fleet.objects.update(due_at=timezone.now() + timedelta(minutes=5))
    assert "process_fleets" not in sweeps_with_work()
    Fleet.objects.update(due_at=timezone.now() - timedelta(minutes=5))
    set_clock(timezone.now() - timedelta(hours=1))
    assert "process_fleets" in sweeps_with_work()


@pytest.mark.parametrize("sweep", sorted(FREQUENT - {"refresh_backends"}))  # That one asks for any backend.
def test_beat_asks_all_that_the_sweep_would(sweep, set_clock):
    set_clock(now := timezone.now())
    finders = finders_by_sweep()[sweep]
    with CaptureQueriesContext(connection) as swept:
        app.tasks[sweep].run()
    with CaptureQueriesContext(connection) as asked:
        for finder in finders:
            finder(*[now][: len(signature(finder).parameters)])
    assert [query["sql"] for query in swept] == [query["sql"] for query in asked]


def test_without_the_mark_of_edits_every_sweep_is_sent():
    PeriodicTasks.objects.all().delete()
    go_round(start(sent := []))
    assert set(sent) == SWEEP_SECONDS.keys()


@pytest.mark.parametrize(("second", "is_due", "pause"), [(14.5, False, 0.5), (15.25, True, 14.75)])
def test_a_sweep_that_was_late_is_next_due_at_a_multiple_of_its_interval(set_clock, second, is_due, pause):
    noon = datetime(2020, 1, 1, 12, tzinfo=UTC)
    PeriodicTask.objects.update(last_run_at=noon + timedelta(seconds=4))
    entry = start([]).schedule["process_fleets"]
    set_clock(noon + timedelta(seconds=second))
    assert entry.is_due() == (is_due, pause)


def test_the_times_of_the_latest_sweeps_are_stored_and_are_no_edit():
    table, began, edited_at = start([]), timezone.now(), PeriodicTasks.last_change()
    go_round(table)
    table.sync()
    assert not PeriodicTask.objects.filter(last_run_at__lt=began).exists()
    assert PeriodicTasks.last_change() == edited_at


def test_an_edit_shows_at_the_next_look(monkeypatch):
    table = start([])
    sweep = PeriodicTask.objects.get(task="process_volumes")
    sweep.enabled = False
    sweep.save()
    assert sweep.name in table.schedule
    monkeypatch.setattr(timetable, "EDITS_SECONDS", 0)
    assert sweep.name not in table.schedule
