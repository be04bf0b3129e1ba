"""What the ledger keeps for the scheduler, and what happens as a budget runs out."""

import math
from datetime import UTC, datetime, timedelta

import pytest
from django.db import OperationalError, connection

from dstackd.core.models import Allowance, Consumption, User
from dstackd.usage.budgets import enforce_budgets
from dstackd.usage.ledger import SETTLING_TIME, catch_up
from dstackd.usage.tasks import record_usage
from fleets.link.reports import Ended
from runs.models import Job
from tests.support.api import latest
from tests.usage.past import at, job, machine, record, volume

GPU = {"resources": {"gpu": 1}}  # A dollar an hour.


def test_consumption_is_each_gpu_hour_aged_however_the_sweeps_fall(project, admin):
    host, ann = machine(project, 0), User.objects.create(name="ann")
    job(host, [0, 1], admin, 0, 24)
    job(host, [2], ann, 1, 1.01)
    for hours in (0.5, 0.5, 1.005, 7, 24, 30):
        record(hours)
    job(host, [0, 1], admin, 48, 72)
    record(72)

    a_day_of_two_gpus = 2 * 24 * 0.5 / math.log(2)
    assert {row.user: (row.gpu_hours, row.counted_until) for row in Consumption.objects.all()} == {
        admin: (pytest.approx(a_day_of_two_gpus * (1 + 1 / 4)), at(72)),
        ann: (pytest.approx(0.01 * 0.5 ** ((4 - 1.005) / 24)), at(4)),
    }


def test_a_sweep_that_dies_counts_neither_consumption_nor_spend(api, project, admin):
    job(machine(project, 0, price=4), [0], admin, 0)
    api.post("allowances/set", {"monthly_budget": 100})

    def die_at_the_budgets(execute, sql, *rest):
        if sql.startswith('UPDATE "core_allowance"'):
            raise OperationalError("the connection was lost")
        return execute(sql, *rest)

    with pytest.raises(OperationalError), connection.execute_wrapper(die_at_the_budgets):
        record(1)
    assert not Consumption.objects.exists()
    record(1)
    assert Allowance.objects.get().spent == pytest.approx(4)


def test_a_budget_counts_its_month_from_the_moment_it_is_set(api, project, other_project, admin, account):
    def left(hours):
        return [row.money_left(at(hours)) for row in Allowance.objects.order_by("id")]

    job(machine(project, 0, price=8), [0], admin, 0)
    volume(account, 0, price=1)
    machine(other_project, 0, price=1000)
    record(2)
    api.post("allowances/set", {"monthly_budget": 20})
    api.post("allowances/set", {"username": "admin", "monthly_budget": 20})
    assert left(2) == pytest.approx([2, 16])

    record(3)
    assert left(3) == pytest.approx([0, 14])
    assert left(4) == [20, 20]  # March, which the ledger has not reached.
    record(5)
    assert left(5) == pytest.approx([11, 18])


def test_the_list_shows_the_months_spend_with_and_without_a_budget(api, project, admin, monkeypatch):
    job(machine(project, 0, price=8), [0], admin, 0)
    record(6)
    api.post("allowances/set", {"monthly_budget": 20})
    api.post("allowances/set", {"username": "admin"})
    monkeypatch.setattr("django.utils.timezone.now", lambda: at(6))

    assert [(row["spent"], row["money_left"]) for row in api.post("allowances/list")] == [(16, 4), (4, None)]


def test_each_event_comes_once_until_the_budget_is_raised_or_the_month_ends(api, project):
    def new_events(hours):
        before = len(api.events())
        record(hours)
        for _ in range(2):
            enforce_budgets(now=at(hours))
        return [event.replace("project main has spent ", "") for event in api.events()[before:]]

    machine(project, 0, price=10)
    api.post("allowances/set", {"monthly_budget": 20, "warn_at_percent": 50})

    assert new_events(0.9) == []
    assert new_events(1.1) == ["Budget warning at 50%: $11.00 of $20.00"]
    assert new_events(1.9) == []
    assert new_events(2.1) == ["Budget reached: $21.00 of $20.00"]
    api.post("allowances/set", {"monthly_budget": 30})
    assert new_events(2.2) == []
    assert new_events(3.5) == ["Budget reached: $35.00 of $30.00"]
    assert new_events(6) == ["Budget warning at 50%: $20.00 of $30.00"]


def test_the_sweep_looks_at_the_budgets(api):
    api.post("allowances/set", {"monthly_budget": 0})

    record_usage.run()

    assert api.events()[-1].startswith("Budget reached: project main")


@pytest.fixture
def sky(sky):
    """Early in a month, so that a test's hours all fall into it."""
    later = sky.now + timedelta(days=32)
    sky.skip_quietly(seconds=(datetime(later.year, later.month, 2, tzinfo=UTC) - sky.now).total_seconds())
    catch_up(now=sky.now)  # Or it would start from today, a day at a time.
    return sky


def keep_books(sky, **skipped):
    sky.skip_quietly(**skipped)
    catch_up(now=sky.now + SETTLING_TIME)
    enforce_budgets(now=sky.now)
    sky.work()


def test_a_spent_budget_stops_cloud_work_only_if_it_says_so(sky, api, cloud):
    sky.apply(nodes=2, **GPU)
    sky.boot()
    sky.add_host()
    sky.start(rented := api.submit(fleets=["pool"], retry=True, **GPU))
    sky.start(own := api.submit(fleets=["rack"]))
    api.post("allowances/set", {"monthly_budget": 3})
    keep_books(sky, hours=2)
    assert (api.get(rented)["status"], sorted(sky.statuses())) == ("running", ["busy", "idle"])

    api.post("allowances/set", {"stops_at_budget": True})
    keep_books(sky)
    assert sky.allocation(rented).desired == "stop"
    sky.end(rented, ending="stopped", exit_status=143)
    keep_books(sky, minutes=1)
    sky.work(seconds=120, every=40)

    assert [api.get(run)["status"] for run in (rented, own)] == ["failed", "running"]
    assert latest(api.get(rented))["error"] == "The monthly budget of project main, $3.00, is spent."
    assert [row.termination_reason for row in sky.instances() if row.is_cloud] == ["over_budget"] * 2
    assert cloud.machines() == []

    api.post("allowances/set", {"monthly_budget": 30})
    sky.boot()
    assert sky.statuses() == ["idle", "idle"]


def test_a_users_spent_budget_stops_only_their_runs_also_those_that_are_launching(sky, api, api_as):
    ann = api_as("ann", "user")
    sky.apply()
    running, others = (each.submit(retry=True, **GPU) for each in (ann, api))
    sky.boot()
    for run in (running, others):
        sky.start(run)
    sky.skip(hours=2)
    launching = ann.submit(name="late", retry={"duration": "90d"}, **GPU)
    sky.work()
    assert Job.objects.get(run__name="late").awaited_id is not None
    api.post("allowances/set", {"username": "ann", "monthly_budget": 1, "stops_at_budget": True})

    keep_books(sky)

    assert [api.get(run)["status"] for run in (running, launching, others)] == [
        "terminating",
        "failed",
        "running",
    ]
    assert "budget of user ann in project main" in latest(api.get(launching))["termination_reason_message"]
    assert [row.termination_reason for row in sky.instances()] == [""] * 3


def test_a_run_that_ends_as_the_budget_does_is_done(sky, api):
    sky.apply(nodes=1, **GPU)
    sky.boot()
    sky.start(run := api.submit(**GPU))
    api.post("allowances/set", {"monthly_budget": 0, "stops_at_budget": True})
    sky.report(run, 0, Ended, ending="exited", started=True, exit_status=0, message="")

    keep_books(sky)

    assert api.get(run)["status"] == "done"


def test_a_run_that_a_drain_is_stopping_outlives_the_budget_and_waits_for_money(sky, api):
    sky.apply(nodes=1, **GPU)
    sky.boot()
    sky.start(run := api.submit(tags={"dstackd-preemptible": "true"}, **GPU))
    api.post("instances/drain", {"ids": [str(sky.instances()[0].id)], "reason": "New driver"})
    sky.settle()
    api.post("allowances/set", {"monthly_budget": 0, "stops_at_budget": True})

    keep_books(sky)
    sky.end(run, ending="stopped", exit_status=143)
    keep_books(sky, minutes=1)
    sky.work(seconds=120, every=40)
    assert (api.get(run)["status"], sky.cloud.machines()) == ("submitted", [])

    api.post("allowances/delete", {"username": None})
    sky.boot()
    assert api.get(run)["status"] == "provisioning"


def test_a_fleet_waits_for_money_to_reach_its_target_and_says_so(sky, api):
    def message():
        return api.post("fleets/get", {"name": "pool"})["status_message"]

    api.post("allowances/set", {"monthly_budget": 1.5})
    sky.apply(nodes={"min": 1, "target": 3, "max": 3}, **GPU)
    assert sky.statuses() == []
    sky.work(seconds=80, every=40)

    assert len(sky.statuses()) == 1  # Its minimum is within the budget.
    assert sum(event.startswith("Not launching") for event in api.events()) == 1
    assert message().startswith("Not launching 2 instances: the monthly budget of project main has $1.50 of")
    api.post("allowances/set", {"monthly_budget": 10})
    sky.boot()
    assert (sky.statuses(), message()) == (["idle"] * 3, None)


def test_a_top_up_waits_for_the_next_month(sky, api):
    sky.apply(nodes=1, **GPU)
    sky.boot()
    api.post("allowances/set", {"monthly_budget": 2.5})
    keep_books(sky, hours=2)
    api.post("fleets/delete_instances", {"name": "pool", "instance_nums": [0]})
    sky.work(seconds=160, every=40)

    fleet = api.post("fleets/get", {"name": "pool"})
    assert fleet["instances"] == []
    assert fleet["status_message"].startswith("Not launching 1 instance: the monthly budget of project main")
    sky.jump(days=31)
    assert len(sky.statuses()) == 1


def test_a_stopped_service_ends_and_a_stopped_scheduled_run_keeps_its_schedule(sky, api):
    sky.apply(nodes=2, **GPU)
    sky.boot()
    sky.start(service := api.submit(type="service", port=80, retry=True, **GPU))
    sky.start(nightly := api.submit(schedule={"cron": "0 12 * * *"}, **GPU))
    api.post("allowances/set", {"monthly_budget": 0, "stops_at_budget": True})

    keep_books(sky)
    for run in (service, nightly):
        sky.end(run, ending="stopped", exit_status=143)

    assert [api.get(run)["status"] for run in (service, nightly)] == ["failed", "pending"]
    assert "monthly budget" in latest(api.get(service))["error"]
