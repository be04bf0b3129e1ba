"""Reservations, preemption, quotas and shares, from the API to the hosts."""

from datetime import timedelta
from functools import partial

import pytest

from dstackd.core.models import Allowance, Consumption, Project, User
from fleets.link.reports import Ended
from runs import scheduler
from runs.forecasts import store_forecast
from runs.models import Job, Run
from runs.reconciler import reconcile_run
from runs.tenants import load_tenants
from tests.runs.test_scheduler import QUEUED, placed_names
from tests.support.api import latest, task
from tests.support.passes import schedule_project

SPARE = {"tags": {"dstackd-preemptible": "true"}}


def submit(api, name, gpus=1, **fields):
    return api.submit(name=name, resources={"gpu": gpus}, **{"retry": QUEUED} | fields)


def said(api, run):
    return api.get(run)["status_message"]


def test_a_large_run_starts_although_small_ones_keep_arriving(api, estate):
    estate.add_host(blocks=4, gpus=4)
    estate.add_host("cpus")
    first = [submit(api, f"first-{n}") for n in range(4)]
    big = submit(api, "big", 4)
    for number, run in enumerate(first):
        small = submit(api, f"small-{number}")
        estate.end(run)
        if number == 0:
            assert "reserved for it on rack-0" in said(api, big)
            assert "reserved for run big" in said(api, small)
            assert said(api, small).endswith("(place 2 of 2 in the queue)")
            submit(api, "other", 0)
    assert sorted(placed_names()) == ["big", "other"]


def test_a_short_run_backfills_and_counts_its_time_to_stop(api, estate):
    estate.add_host(blocks=4, gpus=4)
    estate.start(submit(api, "first", max_duration="1h", stop_duration=0))
    submit(api, "big", 4)
    submit(api, "slow-to-stop", max_duration="50m", stop_duration="20m")
    submit(api, "short", max_duration="50m")
    estate.settle()
    assert placed_names() == ["short"]


def test_a_run_behind_the_next_is_told_its_estimated_start_while_there_is_one(api, estate):
    estate.add_host(gpus=1)
    limited = {"max_duration": "1h", "stop_duration": 0}
    estate.start(submit(api, "first", **limited))
    second, third = submit(api, "second", **limited), submit(api, "third")
    estate.settle()
    store_forecast(estate.project.id, now=estate.now)
    expected_at = Job.objects.get(run=third["id"]).expected_at
    assert abs(expected_at - estate.now - timedelta(hours=2)) < timedelta(minutes=2)
    assert f"Its estimated start is {expected_at:%Y-%m-%d %H:%M} UTC (place 2" in said(api, third)
    assert "should be free by" in said(api, second)
    assert "estimated" not in said(api, second)

    submit(api, "endless", priority=1)
    estate.settle()
    store_forecast(estate.project.id, now=estate.now)
    assert "estimated" not in said(api, third)


def test_remembered_tenants_are_those_that_a_fresh_load_gives(api, estate):
    def assert_alike(count):
        load = partial(load_tenants, [estate.project.id], with_launches=True, now=estate.now)
        assert sorted(remembered := load(with_prices=False)) == sorted(load(with_prices=True))
        assert len(remembered) == count

    estate.add_host(blocks=8, gpus=8)
    stopped, ended, _ = runs = [submit(api, f"firm-{number}", max_duration="1h") for number in range(3)]
    for run in *runs, submit(api, "spare", **SPARE):
        estate.start(run)
    assert_alike(4)
    api.post("runs/set_priority", {"run_name": "spare", "priority": 9})
    api.stop(stopped)
    late = submit(api, "late", max_duration="1h")
    estate.settle()
    estate.report(ended, 0, Ended, ending="exited", started=True, exit_status=0, message="")
    assert_alike(5)
    estate.start(late)
    assert_alike(4)


def test_a_preempted_run_is_stopped_gently_and_keeps_its_place(api, estate):
    estate.add_host(gpus=1)
    spare = submit(api, "spare", retry=None, **SPARE)
    estate.start(spare)
    submit(api, "later", **SPARE)
    urgent = submit(api, "urgent", retry=None)
    estate.settle()
    assert estate.allocation(spare).desired == "stop"
    assert said(api, urgent).startswith("waiting: preemptible runs are making room")

    estate.end(spare)  # It has saved its work, and exits with 0.
    assert placed_names() == ["urgent"]
    estate.skip(days=9)
    estate.end(urgent)
    assert placed_names() == ["spare"]
    attempts = api.get(spare)["jobs"][0]["job_submissions"]
    assert attempts[0]["termination_reason_message"] == "Preempted for a run of priority 0."

    estate.end(spare)
    assert (api.get(spare)["status"], len(attempts)) == ("done", 2)


def test_each_waiting_run_makes_its_own_room_and_no_more(api, estate):
    estate.add_host(blocks=4, gpus=4)
    for number in range(4):
        estate.start(submit(api, f"spare-{number}", **SPARE))
    for number in range(3):
        submit(api, f"firm-{number}")
    for _ in range(5):
        schedule_project(estate.project.id, now=estate.now)
    assert sorted(Job.objects.filter(is_requeued=True).values_list("run__name", flat=True)) == [
        f"spare-{number}" for number in (1, 2, 3)
    ]


def test_a_run_that_is_stopped_while_it_is_preempted_stays_stopped(api, estate):
    estate.add_host(gpus=1)
    estate.start(spare := submit(api, "spare", **SPARE))
    submit(api, "urgent")
    estate.settle()
    api.stop(spare)
    estate.end(spare)
    assert (api.get(spare)["status"], placed_names()) == ("terminated", ["urgent"])


def test_a_victim_that_leaves_in_the_middle_of_a_pass_is_the_only_one(api, estate, monkeypatch):
    estate.add_host(blocks=2, gpus=2)
    estate.start(submit(api, "old", **SPARE))
    estate.start(victim := submit(api, "new", **SPARE))
    submit(api, "urgent", retry=None)
    estate.settle()
    load_limits = scheduler.load_limits

    def overtaken(*arguments, now):
        estate.report(victim, 0, Ended, ending="exited", started=True, exit_status=0, message="")
        reconcile_run(victim["id"], now=now)
        return load_limits(*arguments, now=now)

    monkeypatch.setattr(scheduler, "load_limits", overtaken)
    schedule_project(estate.project.id, now=estate.now)
    assert (placed_names(), Job.objects.filter(is_requeued=True).count()) == (["urgent"], 1)


@pytest.mark.parametrize(("stop_duration", "desired"), [("1m", "run"), ("off", "stop")])
def test_a_stop_spares_the_victim_only_if_it_is_sure_to_end(api, estate, stop_duration, desired):
    estate.add_host(blocks=2, gpus=2)
    estate.start(spare := submit(api, "spare", **SPARE))
    estate.start(stopped := submit(api, "stopped", stop_duration=stop_duration))
    api.stop(stopped)
    estate.settle()
    urgent = submit(api, "urgent", retry=None)
    estate.settle()
    assert (estate.allocation(spare).desired, api.get(urgent)["status"]) == (desired, "submitted")


def test_a_run_that_is_preempted_after_its_master_is_done_waits_too(api, estate):
    for _ in range(2):
        estate.add_host(gpus=1, cluster=True)
    pair = submit(api, "pair", nodes=2, retry=None, **SPARE)
    for job in (0, 1):
        estate.start(pair, job)
    estate.end(pair)
    submit(api, "urgent", nodes=2)
    estate.end(pair, 1)
    assert (placed_names(), api.get(pair)["status"]) == (["urgent"] * 2, "submitted")


def test_the_job_of_a_project_that_has_left_the_domain_is_still_seen(api, estate):
    estate.add_host(blocks=2, gpus=2)
    estate.start(submit(api, "guest", max_duration="1h"))
    api.post("/api/projects/create", {"project_name": "former"})
    Job.objects.update(project=Project.objects.get(name="former"))
    big = submit(api, "big", 2)
    estate.settle()
    assert "should be free by" in said(api, big)


def test_advice_is_taken_back_from_those_who_drop_out_of_the_head(api, estate):
    estate.add_host(blocks=4, gpus=4)
    Allowance.objects.create(project=estate.project, discipline="greedy")
    submit(api, "first")
    runs = [submit(api, f"big-{number}", 4) for number in range(4)]
    estate.settle()
    assert "room now for `gpu: 3`" in said(api, runs[-1])
    for number in range(3):
        submit(api, f"filler-{number}")
        estate.settle()
    assert not any("room now" in said(api, run) for run in runs)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tags": {"dstackd-preemptible": "maybe"}}, "maybe"),
        (SPARE | {"stop_duration": "off"}, "needs a `stop_duration`"),
        (SPARE | {"type": "service", "port": 80}, "would drop requests"),
    ],
)
def test_what_cannot_be_preemptible_is_refused(api, fields, cause):
    assert cause in api.refused("runs/apply", {"plan": {"run_spec": task(**fields)}}).message


def test_a_project_can_queue_every_run(api, estate):
    Project.objects.update(queue_duration=timedelta(hours=1))
    run = api.submit()
    estate.skip(minutes=59)
    assert api.get(run)["status"] == "submitted"
    estate.skip(minutes=2)
    assert latest(api.get(run))["termination_reason"] == "failed_to_start_due_to_no_capacity"


def test_a_users_quota_holds_up_nobody_else_and_the_whole_lane_is_told(api, api_as, estate):
    estate.add_host(blocks=2, gpus=2)
    ann = api_as("ann", "user")
    Allowance.objects.create(project=estate.project, user=User.objects.get(name="ann"), max_gpus={"h100": 1})
    runs = [submit(ann, f"ann-{number}") for number in range(6)]
    submit(api, "other")
    estate.settle()
    assert sorted(placed_names()) == ["ann-0", "other"]
    assert all("quota of user ann for H100 GPUs, 1," in said(api, run) for run in runs[1:])


def test_a_large_run_gets_its_quota_although_small_ones_keep_arriving(api, estate):
    estate.add_host(blocks=8, gpus=8)
    Allowance.objects.create(project=estate.project, max_gpus={"any": 3})
    first = [submit(api, f"first-{n}") for n in range(3)]
    submit(api, "big", 3)
    for number, run in enumerate(first):
        submit(api, f"small-{number}")
        estate.end(run)
    assert placed_names() == ["big"]


def test_whoever_has_used_less_lately_goes_first(api, api_as, estate):
    Allowance.objects.create(project=estate.project, shares_fairly=True)
    for name, gpu_hours, days_ago in ("ann", 10, 0), ("bob", 100, 7):
        submit(api_as(name, "user"), name)
        then = estate.now - timedelta(days=days_ago)
        user = User.objects.get(name=name)
        Consumption.objects.create(project=estate.project, user=user, gpu_hours=gpu_hours, counted_until=then)
    estate.add_host(gpus=1)
    estate.settle()
    assert placed_names() == ["bob"]


def test_launches_count_against_a_quota_and_cannot_fall_through_past_it(sky, api):
    sky.apply(nodes="0..")
    Allowance.objects.create(project=sky.project, max_gpus={"any": 1})
    first, second = (submit(api, name, "1..", **SPARE) for name in ("first", "second"))
    sky.settle()
    schedule_project(sky.project.id, now=sky.now)

    (instance,) = sky.instances()
    assert (instance.requested.resources.gpu.count.max, instance.requested.tags) == (1, {})
    assert Run.objects.get(id=first["id"]).fleet_id == instance.fleet_id
    assert "quota of project main" in said(api, second)


def test_no_machine_is_launched_past_the_budget(sky, api):
    if (sky.now + timedelta(days=10)).month != sky.now.month:  # A run's cost counts only to the month's end.
        sky.skip_quietly(days=10)
    sky.apply(nodes="0..")
    Allowance.objects.create(project=sky.project, monthly_budget=1)
    dear = submit(api, "dear", max_duration="9d", stop_duration=0)
    sky.settle()
    assert (sky.instances(), "monthly budget of project main" in said(api, dear)) == ([], True)

    submit(api, "brief", max_duration="10m", stop_duration=0)
    sky.settle()
    (instance,) = sky.instances()
    assert instance.requested.wanted.max_price >= instance.offer.price
