"""Runs that launch their own instances."""

from datetime import timedelta

import pytest

from backends.models import Stock
from backends.surveys import reconcile_stock
from dstackd.core.changes import Conflict
from fleets.models import Instance
from runs import scheduler
from runs.models import Job
from tests.support.api import latest, task
from tests.support.clouds import connect, on_every_cloud
from tests.support.passes import schedule_project


def state(api, run):
    fresh = api.get(run)
    return fresh["status"], latest(fresh)["termination_reason"]


def message(api, run):
    return latest(api.get(run))["termination_reason_message"]


def named(offers):
    return [(it["instance"]["name"], it["region"], it["availability"]) for it in offers]


@on_every_cloud
def test_a_run_launches_the_cheapest_machine_that_fits_and_it_goes_once_idle(sky, api, cloud):
    sky.apply(tags={"team": "vision", "job": "any"})
    run = api.submit(resources={"gpu": "24GB", "disk": "200GB.."}, tags={"job": "train"})
    sky.settle()
    assert api.get(run)["status_message"] == "waiting: instance pool-0 is being launched"
    assert "Stop their runs first" in api.refused("fleets/delete", {"names": ["pool"]}).message
    sky.work(seconds=10)
    (vm,) = cloud.machines()
    assert (vm.instance_type, vm.region, vm.spot, vm.disk_gb) == (cloud.GPU, cloud.REGIONS[0], False, 200)
    assert vm.tags.items() >= {"team": "vision", "job": "train"}.items()
    shown = latest(api.get(run))
    assert (shown["status"], shown["job_provisioning_data"]["backend"]) == ("provisioning", cloud.TYPE)

    sky.boot()
    sky.start(run)
    assert (sky.workload(run)["gpus"], sky.statuses()) == ([0], ["busy"])
    sky.jump(hours=1)
    sky.end(run)
    assert api.get(run)["cost"] == pytest.approx(shown["job_provisioning_data"]["price"], rel=0.02)
    sky.jump(minutes=4)
    assert sky.statuses() == ["idle"]
    sky.work(seconds=80, every=20)
    assert (sky.statuses(), cloud.machines()) == ([], [])


def test_the_plan_shows_instances_first_and_then_the_offers_that_run_and_fleet_both_allow(sky, api, cloud):
    cheap, dear = cloud.REGIONS
    sky.apply(nodes="1..2", instance_types=[cloud.SMALL, cloud.GPU])
    sky.boot()
    plan = api.plan(instance_types=[cloud.SMALL, cloud.BIG])["job_plans"][0]
    expected = [
        (cloud.SMALL, cheap, "idle"),
        (cloud.SMALL, cheap, "available"),
        (cloud.SMALL, dear, "available"),
    ]
    assert (named(plan["offers"]), plan["total_offers"]) == (expected, 3)
    assert plan["max_price"] == plan["offers"][-1]["price"]
    assert named(api.plan(creation_policy="reuse")["job_plans"][0]["offers"]) == expected[:1]
    assert "`spot_policy`" in api.plan(spot_policy="spot")["job_plans"][0]["no_offers_reason"]

    browsing = {"run_spec": task(":", resources={"gpu": 8}, spot_policy="spot"), "max_offers": 1}
    plan = api.post("runs/get_plan", browsing)["job_plans"][0]
    assert (named(plan["offers"]), plan["total_offers"]) == ([(cloud.BIG, cheap, "available")], 2)


def test_an_existing_instance_comes_before_a_new_one_and_the_cheapest_fleet_before_others(sky, api, cloud):
    sky.apply("dear", {"min": 0, "target": 1}, regions=[cloud.REGIONS[1]])
    sky.apply("cheap", "0..1")
    sky.add_host("local", blocks=8)
    sky.boot()
    runs = [api.submit() for _ in range(3)]
    reusing = api.submit(creation_policy="reuse")
    sky.work(seconds=10)
    assert [api.get(run)["fleet"]["name"] for run in runs] == ["dear", "cheap", "dear"]
    assert (state(api, reusing)[1], len(cloud.machines())) == ("failed_to_start_due_to_no_capacity", 3)


def test_the_maximum_is_never_passed_and_a_queued_run_takes_the_instance_that_comes_free(sky, api, cloud):
    sky.apply(nodes="0..1")
    first, queued, refused = api.submit(), api.submit(retry=True), api.submit()
    sky.boot()
    assert "Fleet pool is at its `nodes` maximum. Set `retry`" in message(api, refused)
    sky.end(first)
    assert (state(api, queued)[0], len(cloud.vms)) == ("provisioning", 1)


def test_a_pass_that_another_overtook_launches_nothing(sky, api, monkeypatch):
    sky.apply(nodes="0..1")
    api.submit()
    decide = scheduler.decide_round

    def overtaken(*arguments):
        sky.apply(nodes={"min": 0, "target": 1, "max": 1})
        return decide(*arguments)

    monkeypatch.setattr(scheduler, "decide_round", overtaken)
    with pytest.raises(Conflict):
        schedule_project(sky.project.id, now=sky.now)
    assert Instance.objects.count() == 1


def test_runs_share_the_blocks_of_an_instance_that_is_still_starting(sky, api, cloud):
    sky.apply(blocks="auto", resources={"gpu": 8})
    runs = [api.submit(resources={"gpu": 2}) for _ in range(3)]
    sky.work(seconds=10)
    runs += [api.submit(resources={"gpu": 2}) for _ in range(2)]
    sky.work(seconds=10)
    assert api.get(runs[1])["status_message"].startswith("waiting: an instance that fits is starting")
    sky.boot()
    assert sorted(sky.workload(run)["gpus"] for run in runs) == [[0, 1], [0, 1], [2, 3], [4, 5], [6, 7]]
    assert len(cloud.vms) == 2


def test_a_run_waits_for_the_instance_that_its_fleet_is_starting(sky, api, cloud):
    sky.apply(nodes=1)
    run = api.submit()
    sky.boot()
    assert (state(api, run), len(cloud.vms)) == (("provisioning", None), 1)


def test_a_replica_holds_the_idle_instance_launches_the_rest_and_starts_when_all_are_up(sky, api, cloud):
    sky.apply(nodes="1..3", placement="cluster")
    sky.boot()
    run = api.submit(nodes=3)
    sky.work(seconds=10)
    rival = api.submit(retry={"duration": "1w"})
    sky.answer(sky.instances()[1], runs_containers=True)
    sky.jump(days=4)
    assert sky.statuses() == ["idle", "idle", "provisioning"]
    assert (state(api, rival)[0], Job.objects.exclude(allocation=None).count()) == ("submitted", 0)
    sky.boot()
    addresses = sky.workload(run, 2)["env"]["DSTACK_NODES_IPS"].split()
    assert sorted(addresses) == sorted(vm.address for vm in cloud.machines())
    assert len({vm.zone for vm in cloud.machines()}) == 1


def test_two_runs_that_race_into_an_empty_cluster_land_together(sky, api, cloud):
    sky.apply(placement="cluster")
    api.submit(nodes=2, regions=[cloud.REGIONS[1]])
    api.submit(nodes=2)
    sky.work(seconds=10)
    assert [vm.zone for vm in cloud.machines()] == [cloud.vms[0].zone] * 4


def test_a_run_that_the_cloud_refuses_fails_with_the_clouds_words(sky, api, cloud):
    sky.apply(instance_types=[cloud.SMALL])
    cloud.fail("launch", "no_capacity", times=100)
    run = api.submit()
    sky.work(seconds=10)
    assert state(api, run) == ("failed", "failed_to_start_due_to_no_capacity")
    assert "The cloud refused all 4 tries" in message(api, run)
    assert sky.statuses() == []
    assert {it["availability"] for it in api.plan()["job_plans"][0]["offers"]} == {"not_available"}


def test_with_retry_one_submission_waits_while_its_launches_are_paced(sky, api, cloud):
    sky.apply(instance_types=[cloud.SMALL], regions=[cloud.REGIONS[0]])
    cloud.fail("launch", "fatal", times=100)
    run = api.submit(retry=True)
    sky.work(seconds=100, every=5)
    assert len(sky.instances()) == 3  # After 0, 15 and 45 s.
    assert "the cloud refused" in api.get(run)["status_message"]
    sky.add_host()
    sky.settle()
    assert (state(api, run)[0], Job.objects.count()) == ("provisioning", 1)


def test_a_run_whose_instance_never_comes_up_fails(sky, api, cloud, settings):
    settings.BOOT_TIME_LIMIT = timedelta(seconds=30)
    sky.apply()
    run = api.submit()
    sky.work(seconds=60)
    assert (state(api, run), cloud.machines()) == (("failed", "waiting_instance_limit_exceeded"), [])


def test_stopping_a_run_ends_a_launch_but_keeps_a_machine_for_the_next(sky, api, cloud):
    sky.apply(idle_duration="off")
    cloud.is_slow = True
    early = api.submit()
    sky.work()
    api.stop(early)
    sky.settle()
    assert state(api, early)[0] == "terminated"
    cloud.is_slow = False
    sky.work(seconds=20)
    assert (len(cloud.vms), cloud.machines()) == (1, [])

    late = api.submit()
    sky.work(seconds=10)
    api.stop(late)
    sky.boot()
    sky.jump(days=30)
    assert (sky.statuses(), state(api, late)[0]) == (["idle"], "terminated")


@on_every_cloud
def test_a_spot_interruption_is_retried_on_a_new_machine(sky, api, cloud):
    sky.apply(nodes="0..1", spot_policy="auto")
    run = api.submit(spot_policy="spot", retry={"on_events": ["interruption"]})
    sky.boot()
    sky.start(run)
    cloud.interrupt(cloud.vms[0])
    sky.sweep_machines()  # Its link falls silent.
    sky.work(seconds=40)
    sky.boot()
    first, second = api.get(run)["jobs"][0]["job_submissions"]
    assert (first["termination_reason"], second["status"]) == ("interrupted_by_no_capacity", "provisioning")
    assert "took the spot machine back" in first["termination_reason_message"]
    assert cloud.machines() == [cloud.vms[1]]


def test_an_instance_is_not_retired_under_a_job_that_was_placed_as_its_time_ran_out(sky, api, cloud):
    sky.apply(nodes={"min": 0, "target": 1}, idle_duration="10m")
    sky.boot()
    sky.skip(minutes=11)
    run = api.submit()
    sky.work(seconds=10)
    assert (sky.statuses(), state(api, run)[0], len(cloud.vms)) == (["busy"], "provisioning", 1)


@on_every_cloud
def test_a_reservation_decides_type_and_zone_and_its_instance_serves_it_again(sky, api, cloud):
    zone = cloud.zones(cloud.REGIONS[1])[1]
    name = cloud.add_reservation(zone, cloud.GPU, 1)
    sky.apply()
    assert "no active reservation other" in api.plan(reservation="other")["job_plans"][0]["no_offers_reason"]
    run = api.submit(reservation=name)
    sky.boot()
    sky.end(run)
    again = api.submit(reservation=name)
    sky.work()
    assert [(vm.instance_type, vm.zone, vm.reservation) for vm in cloud.vms] == [(cloud.GPU, zone, name)]
    assert state(api, again)[0] == "provisioning"


def test_a_fleet_is_created_for_a_run_only_by_the_setting_and_goes_with_its_last_instance(
    sky, api, cloud, settings
):
    refused = api.submit()
    sky.work()
    assert message(api, refused) == "The project has no fleet"
    settings.AUTOCREATE_FLEETS = True
    picky, run = (
        api.submit(fleets=["mine"]),
        api.submit(name="train", nodes=2, spot_policy="spot", idle_duration=0),
    )
    sky.boot()
    (fleet,) = api.post("fleets/list")
    assert (fleet["spec"]["autocreated"], fleet["spec"]["configuration"]["placement"]) == (True, "cluster")
    assert (fleet["name"][:6], [vm.spot for vm in cloud.machines()]) == ("train-", [True, True])
    assert message(api, picky) == "The project has no fleet named mine"
    for job in range(2):
        sky.end(run, job)
    sky.work(seconds=20)
    assert (api.post("fleets/list"), cloud.machines()) == ([], [])


def test_a_backend_whose_credentials_were_revoked_is_named_in_the_plan_and_hides_no_other(
    sky, api, cloud, start_cloud
):
    other = start_cloud("gcp")
    account = connect(api, other)
    sky.apply()
    other.fail("any", "auth", times=1000)
    Stock.objects.update(due_at=sky.now)
    reconcile_stock(account.id, now=sky.now)
    plan = api.plan()["job_plans"][0]
    assert {it["backend"] for it in plan["offers"]} == {"aws"}
    assert [problem[:4] for problem in plan["backend_problems"]] == ["gcp:"]
    assert "gcp:" in api.refused("runs/get_plan", {"run_spec": task(":", backends=["gcp"])}).message


def test_machines_that_never_come_up_well_do_not_renew_the_retry_window(sky, api, cloud, settings):
    settings.BOOT_TIME_LIMIT = timedelta(seconds=20)
    sky.apply()
    run = api.submit(retry={"duration": "1m"})
    sky.work()
    assert not sky.answer(sky.instances()[0], runs_containers=True, health="failure", problems=["GPU 0 fell"])
    sky.work(seconds=150)
    assert (api.get(run)["termination_reason"], len(cloud.vms), cloud.machines()) == (
        "retry_limit_exceeded",
        2,
        [],
    )


def test_a_run_waits_for_the_room_of_a_terminating_instance_but_not_for_ever(sky, api, cloud):
    sky.apply(nodes={"min": 0, "target": 1, "max": 1})
    sky.boot()
    cloud.is_slow = True
    api.post("fleets/delete_instances", {"name": "pool", "instance_nums": [0]})
    run = api.submit()
    sky.jump(minutes=9)
    assert "has room once an instance is terminated" in api.get(run)["status_message"]
    sky.jump(minutes=2)
    assert state(api, run) == ("failed", "failed_to_start_due_to_no_capacity")


def test_a_cluster_that_cannot_serve_one_run_still_serves_another(sky, api, cloud):
    sky.apply(placement="cluster")
    cloud.sold_out = {(zone, cloud.BIG) for region in cloud.REGIONS for zone in cloud.zones(region)}
    big, small = api.submit(resources={"gpu": 8}), api.submit()
    sky.work(seconds=20)
    assert (state(api, big)[0], state(api, small)[0]) == ("failed", "provisioning")
