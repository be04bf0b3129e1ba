import pytest
from django_celery_beat.models import IntervalSchedule, PeriodicTask

from dstackd.celery import app
from dstackd.schedule import add_missing_sweeps

pytestmark = pytest.mark.django_db

SWEEPS = {
    "process_runs": 5,
    "process_submitted_jobs": 5,
    "forecast_starts": 15,
    "process_instances": 5,
    "process_fleets": 15,
    "process_volumes": 10,
    "process_gateways": 5,
    "refresh_backends": 15,
    "audit_backends": 300,
    "process_webhooks": 10,
    "record_usage": 60,
    "prune_history": 3600,
    "prune_metrics": 300,
    "prune_code": 3600,
}


def scheduled():
    return sorted((row.task, row.schedule.run_every.total_seconds()) for row in PeriodicTask.objects.all())


def test_the_sweeps_are_added_once_and_name_real_tasks():
    add_missing_sweeps()
    add_missing_sweeps()
    assert scheduled() == sorted(SWEEPS.items())
    app.loader.import_default_modules()
    assert set(SWEEPS) <= set(app.tasks)


def test_an_operators_edits_survive_a_start():
    add_missing_sweeps()
    hourly = IntervalSchedule.objects.create(every=1, period=IntervalSchedule.HOURS)
    PeriodicTask.objects.filter(task="process_runs").update(interval=hourly)
    PeriodicTask.objects.filter(task="process_fleets").update(enabled=False)
    PeriodicTask.objects.filter(task="process_instances").update(name="Look after the machines")
    edited = list(PeriodicTask.objects.order_by("id").values())
    add_missing_sweeps()
    assert list(PeriodicTask.objects.order_by("id").values()) == edited


def test_a_deleted_sweep_comes_back_though_its_interval_exists_twice():
    add_missing_sweeps()
    PeriodicTask.objects.filter(task="process_runs").delete()
    IntervalSchedule.objects.create(every=5, period=IntervalSchedule.SECONDS)
    add_missing_sweeps()
    assert scheduled() == sorted(SWEEPS.items())
