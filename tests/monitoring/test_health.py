import socket
import time
from datetime import timedelta
from types import SimpleNamespace
from uuid import uuid4

import pytest
from django.db import DatabaseError, connection
from django.utils import timezone
from django_celery_beat.models import CrontabSchedule, PeriodicTask

from dstackd.core.tallies import TASK_TIMES
from dstackd.monitoring.health import check_loops, check_own_process, check_parts
from dstackd.monitoring.lag import read_loops
from dstackd.monitoring.models import Presence, Tally
from dstackd.monitoring.pulse import Condition, Pulse
from dstackd.monitoring.queues import examine_worker
from dstackd.monitoring.totals import store_tallies
from dstackd.schedule import SWEEP_SECONDS, add_missing_sweeps
from dstackd.webhooks.actions import send_test
from dstackd.webhooks.models import Delivery, Webhook
from fleets.models import Fleet, Instance
from runs.models import Job, Run
from tests.monitoring.scrapes import Scrape
from tests.support.services import free_port

pytestmark = pytest.mark.django_db
HERE = socket.gethostname()


def ago(**duration):
    return timezone.now() - timedelta(**duration)


def faults(checks):
    return {check.name: check.detail for check in checks if not check.is_ok}


def add_process(role, queue="", *, host=HERE, silent_seconds=-3600, **fields):
    seen_at = ago(seconds=silent_seconds)
    Presence.objects.create(id=uuid4(), role=role, queue=queue, host=host, seen_at=seen_at, **fields)


@pytest.fixture
def sweeps():
    """None is due within the test."""
    add_missing_sweeps()
    PeriodicTask.objects.update(date_changed=ago(hours=-1))


def test_each_part_that_is_missing_silent_or_troubled_is_named(settings):
    settings.EMBEDDED, settings.REDIS_URL = False, f"redis://:hunter2@127.0.0.1:{free_port()}/0"
    add_process("beat", silent_seconds=21)
    add_process("worker", "fast", host="a", backlog=3)
    add_process("worker", "fast", host="b", trouble="is stuck")
    add_process("worker", "slow", host="b", trouble="is stuck")

    checks = check_parts()

    found = faults(checks)
    assert "hunter2" not in found.pop("Redis")
    assert found == {
        "Beat": "None is running. Start `dstackd beat`.",
        "Workers of the slow queue": "The one on b is stuck.",
    }
    assert checks[3].detail == "1 running, on a. The one on b is stuck. Tasks waiting for a thread: 3."


def test_no_check_raises_without_the_database():
    def refuse(*_):
        raise DatabaseError("no route\nSELECT")

    with connection.execute_wrapper(refuse):
        found = faults([*check_parts(), *check_loops(), check_own_process("beat")])

    assert found.pop("Database") == "It does not answer: no route"
    assert list(found.values()) == ["Unknown, as the database does not answer."] * 5


def test_a_container_answers_only_for_its_own_host_and_for_each_of_its_queues():
    add_process("beat", host="elsewhere")
    add_process("worker", "fast")
    assert (check_own_process("beat").is_ok, check_own_process("worker").is_ok) == (False, True)

    add_process("worker", "slow", trouble="is stuck")

    assert not check_own_process("worker").is_ok


@pytest.mark.parametrize(("is_alone", "roles"), [(False, ["beat", "worker"]), (True, ["worker"])])
def test_a_pulse_keeps_one_row_for_a_role_and_a_lone_one_clears_its_predecessors(is_alone, roles):
    add_process("beat")
    conditions = [Condition(backlog=4), Condition("is stuck")]
    pulse = Pulse(is_alone=is_alone)
    pulse.add("worker", conditions.pop, queue="fast")

    assert [pulse.report(), pulse.report()] == [False, True]

    assert sorted(Presence.objects.values_list("role", flat=True)) == roles
    assert Presence.objects.values_list("trouble", "backlog").get(role="worker") == ("", 4)


def test_a_process_that_is_stopped_stores_its_last_counts_and_signs_off():
    pulse = Pulse(is_alone=False)
    pulse.add("web")
    pulse.report()
    TASK_TIMES.observe(7, "last", "ok")

    pulse.stop()
    pulse.run()

    assert Tally.objects.get(part="sum", labels='["last", "ok"]').value == 7
    assert not Presence.objects.exists()


def test_a_worker_is_in_trouble_once_every_thread_has_long_been_busy_while_tasks_wait(monkeypatch):
    def examine(*ages):
        starts = [age and time.time() - age for age in ages]
        tasks = [SimpleNamespace(delivery_info={"routing_key": "fast"}, time_start=at) for at in starts]
        monkeypatch.setattr("celery.worker.state.requests", dict(enumerate(tasks)))
        return examine_worker(SimpleNamespace(concurrency=2, consumer=SimpleNamespace(connection=1)), "fast")

    assert examine(900, 301, None) == ("has had every thread stuck for over 5 min", 1)
    assert [examine(900, 1, None), examine(900, 900), examine(900, None)] == [("", 1), ("", 0), ("", 1)]


@pytest.mark.usefixtures("sweeps")
def test_a_sweep_that_is_paused_deleted_overdue_or_failing_is_named():
    assert [(check.name, check.is_ok) for check in check_loops()] == [(name, True) for name in SWEEP_SECONDS]
    for task in ("process_fleets", "process_gateways", "prune_code", "prune_metrics"):
        TASK_TIMES.observe(1, task, "ok")
    TASK_TIMES.observe(1, "process_instances", "failed")
    store_tallies()
    Tally.objects.update(added_at=ago(minutes=30))
    TASK_TIMES.observe(1, "process_gateways", "failed")
    TASK_TIMES.observe(1, "process_instances", "ok")
    store_tallies()
    PeriodicTask.objects.update(last_run_at=ago(hours=-1))
    PeriodicTask.objects.filter(task="process_runs").update(enabled=False)
    PeriodicTask.objects.filter(task="process_volumes").delete()
    each_minute = CrontabSchedule.objects.create()
    PeriodicTask.objects.filter(task="prune_metrics").update(interval=None, crontab=each_minute)

    found = faults(check_loops())

    assert found.keys() == {f"process_{kind}" for kind in ("runs", "volumes", "fleets", "gateways")} | {
        "prune_metrics"
    }
    assert "paused" in found["process_runs"]
    assert "paused" in found["process_volumes"]
    assert "min overdue" in found["process_fleets"]
    assert "min overdue" in found["prune_metrics"]
    assert "latest sweep failed" in found["process_gateways"]


@pytest.mark.usefixtures("sweeps")
def test_lag_is_the_wait_of_due_work_and_not_the_wait_for_room(api, estate):
    estate.add_host()
    for _ in range(2):
        api.submit(retry=True)
    Job.objects.update(submitted_at=ago(hours=5))
    Run.objects.update(due_at=ago(hours=4))
    Instance.objects.update(machine_due_at=ago(hours=3))
    Fleet.objects.update(due_at=ago(hours=-1))

    assert faults(check_loops()) == {
        sweep: f"Its oldest due work has waited {hours} h. Not swept yet."
        for sweep, hours in (("process_submitted_jobs", 5), ("process_runs", 4), ("process_instances", 3))
    }
    lags = Scrape(api).by("loop", "dstackd_loop_lag_seconds")
    assert (lags["process_runs"] // 3600, lags["process_fleets"]) == (4, 0)

    Instance.objects.update(machine_due_at=None)
    estate.settle()
    Fleet.objects.update(status="terminating", due_at=ago(hours=1))
    assert Job.objects.waiting().count() == 1
    assert faults(check_loops()) == {}


@pytest.mark.usefixtures("sweeps")
@pytest.mark.parametrize(("failures", "late"), [(0, ["process_webhooks"]), (1, [])])
def test_a_due_delivery_is_lag_unless_its_receiver_is_down(failures, late):
    webhook = Webhook.objects.create(name="chat", starts_after=0, failures=failures, resume_at=ago(days=1))
    Delivery.objects.create(
        webhook=webhook, event_id=uuid4(), payload={}, created_at=ago(), due_at=ago(hours=1)
    )

    assert list(faults(check_loops())) == late


def test_a_test_message_waits_from_when_it_was_asked_for(admin):
    Webhook.objects.create(name="chat", starts_after=0, created_at=ago(days=30), resume_at=ago(days=30))
    send_test(None, "chat", actor=admin)
    lags = {loop.sweep: loop.lag for loop in read_loops(now=ago(hours=-1))}
    assert lags["process_webhooks"] // timedelta(hours=1) == 1
