import pytest
from django.utils import timezone
from django_celery_beat.models import (
    ClockedSchedule,
    CrontabSchedule,
    PeriodicTask,
    PeriodicTasks,
    SolarSchedule,
)

from dstackd.schedule import add_missing_sweeps, set_interval
from tests.support.browser import Console, text_of


@pytest.fixture
def console(admin):
    add_missing_sweeps()
    return Console(admin)


def sweep(name):
    return PeriodicTask.objects.get(name=name)


def test_a_new_interval_is_for_that_sweep_alone_and_beat_is_told(console, api):
    before = PeriodicTasks.last_change()

    console.act("change_interval", sweep("process_runs"), seconds=60)

    assert (sweep("process_runs").interval.every, sweep("process_submitted_jobs").interval.every) == (60, 5)
    assert PeriodicTasks.last_change() > before
    assert api.events()[-1] == "Sweep process_runs runs every 60 s"


def test_an_interval_replaces_any_other_kind_of_schedule(admin):
    add_missing_sweeps()
    others = {
        "crontab": CrontabSchedule.objects.create(),
        "solar": SolarSchedule.objects.create(event="sunrise", latitude=0, longitude=0),
        "clocked": ClockedSchedule.objects.create(clocked_time=timezone.now()),
    }
    for kind, other in others.items():
        PeriodicTask.objects.filter(name="prune_code").update(interval=None, **{kind: other})
        set_interval([sweep("prune_code")], 60, actor=admin)
        assert (sweep("prune_code").interval.every, getattr(sweep("prune_code"), kind)) == (60, None)


def test_hosts_must_be_looked_at_often(console):
    page = text_of(
        console.act("change_interval", sweep("process_fleets"), sweep("process_instances"), seconds=60)
    )

    assert "'process_instances' must run every 15 s or more often" in page
    assert sweep("process_fleets").interval.every == 15


def test_a_sweep_is_paused_once_confirmed_and_resumed(console, api):
    console.act("pause", sweep("process_fleets"), confirmed=False)
    assert sweep("process_fleets").enabled

    console.act("pause", sweep("process_fleets"))
    assert not sweep("process_fleets").enabled
    assert "paused" in console.read(sweep("process_fleets"))

    console.act("resume", sweep("process_fleets"))
    assert sweep("process_fleets").enabled
    assert api.events()[-2:] == ["Sweep process_fleets paused", "Sweep process_fleets resumed"]
