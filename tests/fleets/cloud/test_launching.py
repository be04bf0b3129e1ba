"""One instance's way to a machine and back, whatever the cloud or the worker does."""

from datetime import timedelta

import pytest
from django.db import connection
from django.utils.html import escape

from backends.calls import backend_of, calling
from backends.errors import OutOfTurn
from dstackd.core.changes import Conflict
from fleets.cloud.failures import MAX_THROTTLED_CALLS
from fleets.cloud.machines import reconcile_machine
from fleets.models import Launch
from tests.fleets.cloud.orders import fresh, launch_one, outlast_read_lag
from tests.support.clouds import connect, on_every_cloud


def test_an_unsure_launch_is_settled_before_another_zone_is_tried(sky, cloud):
    instance = launch_one(sky)
    cloud.fail("launch", "drop_after")
    cloud.hook("after", "launch", lambda: cloud.fail("any", "auth", times=1000))
    sky.work(seconds=60)
    assert (fresh(instance).status, instance.launches.count(), len(cloud.vms)) == ("pending", 1, 1)
    cloud.mend()
    sky.work(seconds=20)
    assert fresh(instance).status == "provisioning"
    assert [vm.address for vm in cloud.machines()] == [fresh(instance).hostname]


def test_an_offer_whose_launch_never_gets_an_answer_is_not_tried_for_ever(sky, cloud):
    instance = launch_one(sky)
    cloud.fail("launch", "server_error", times=3)
    sky.work(seconds=30)
    assert (cloud.count("launch"), cloud.vms) == (3, [])
    outlast_read_lag(sky)
    first, second = instance.launches.order_by("created_at")
    assert (first.failure, second.machine_id) == ("The provider gave no clear answer.", cloud.vms[0].id)


def test_a_backend_that_crashes_on_one_offer_moves_on_to_the_next(sky, cloud, monkeypatch):
    backend = backend_of(sky.account)
    prepare, crashes = backend.prepare, [ZeroDivisionError()]

    def crash_once(order):
        if crashes:
            raise crashes.pop()
        return prepare(order)

    monkeypatch.setattr(backend, "prepare", crash_once)
    instance = launch_one(sky)
    sky.work(seconds=10)
    assert fresh(instance).status == "provisioning"
    assert "crashed with ZeroDivisionError" in instance.launches.earliest("created_at").failure


@pytest.mark.django_db(transaction=True)
def test_a_worker_that_wakes_after_its_launch_was_closed_takes_its_machine_back(sky, cloud):
    def close_it():
        Launch.objects.update(
            closed_at=sky.now, failure="Another worker gave up on it.", failure_kind="other"
        )
        connection.close()

    instance = launch_one(sky)
    cloud.hook("before", "launch", close_it)
    with pytest.raises(Conflict):
        reconcile_machine(instance.id, now=sky.now)
    assert (len(cloud.vms), cloud.machines()) == (1, [])


@on_every_cloud
def test_it_falls_through_zones_and_offers_and_everyone_skips_them_for_a_while(sky, cloud):
    cheap, dear = cloud.REGIONS
    cloud.sold_out = {(zone, cloud.SMALL) for zone in cloud.zones(cheap)}
    first = launch_one(sky, "first", instance_types=[cloud.SMALL])
    sky.work(seconds=40)
    assert [launch.offer.region for launch in first.launches.order_by("created_at")] == [cheap, cheap, dear]
    assert fresh(first).status == "provisioning"

    cloud.sold_out = set()
    launch_one(sky, "second")
    sky.work(seconds=10)
    sky.jump(minutes=3)
    launch_one(sky, "third")
    sky.work(seconds=10)
    assert [vm.region for vm in cloud.machines()] == [dear, dear, cheap]


def test_it_tries_no_more_offers_than_the_setting_allows_and_says_why_they_failed(sky, cloud, settings):
    settings.MAX_OFFERS_TRIED = 2
    cloud.fail("launch", "no_capacity", times=100)
    instance = launch_one(sky)
    sky.work(seconds=30)
    assert len({(it.offer.instance_type, it.offer.region) for it in instance.launches.all()}) == 2
    (shown,) = sky.api.post("fleets/get", {"name": "pool"})["instances"]
    assert (shown["status"], shown["termination_reason"]) == ("terminated", "no_offers")
    assert (
        f"refused all 4 tries. aws {cloud.SMALL} in {cloud.REGIONS[0]}" in shown["termination_reason_message"]
    )


def test_a_quota_rules_out_the_region_and_wrong_credentials_the_backend(sky, cloud, start_cloud):
    cloud.fail("launch", "quota")
    instance = launch_one(sky, "first", instance_types=[cloud.SMALL])
    sky.work(seconds=10)
    assert [it.offer.region for it in instance.launches.order_by("created_at")] == list(cloud.REGIONS)

    other = start_cloud("gcp")
    connect(sky.api, other)
    for broken in (cloud, other):
        broken.fail("launch", "auth", times=100)
    instance = launch_one(sky, "second")
    sky.work(seconds=10)
    assert sorted(it.offer.backend for it in instance.launches.all()) == ["aws", "gcp"]


def test_being_throttled_delays_a_launch_and_costs_it_no_offer(sky, cloud):
    cloud.fail("launch", "throttled", times=4)
    instance = launch_one(sky)
    sky.work(seconds=80)
    assert (fresh(instance).status, instance.launches.count()) == ("provisioning", 1)


@on_every_cloud
def test_a_machine_that_fails_after_it_was_accepted_is_replaced_at_the_next_check(sky, cloud):
    cloud.is_slow = True
    instance = launch_one(sky)
    sky.work()
    cloud.run_out_after_accepting(cloud.vms[0])
    cloud.is_slow = False
    sky.work(seconds=10)
    assert (fresh(instance).status, cloud.machines()) == ("provisioning", [cloud.vms[1]])
    assert cloud.vms[1].zone != cloud.vms[0].zone


@on_every_cloud
def test_it_stays_terminating_until_the_provider_confirms(sky, cloud):
    instance = launch_one(sky)
    sky.boot()
    cloud.fail("any", "server_error", times=1000)
    sky.api.post("fleets/delete", {"names": ["pool"]})
    for _ in range(3):
        sky.jump(hours=8)
    assert sky.statuses() == ["terminating"]
    assert "has not confirmed" in fresh(instance).status_message
    assert (
        "still has the machines of 'pool-0'"
        in sky.api.refused("backends/delete", {"backends_names": [cloud.TYPE]}).message
    )

    cloud.mend()
    cloud.is_slow = True
    sky.work(seconds=20)
    assert (sky.statuses(), cloud.vms[0].state) == (["terminating"], "leaving")
    cloud.catch_up()
    sky.work(seconds=10)
    assert (fresh(instance).status, fresh(instance).status_message) == ("terminated", "")
    assert sky.api.post("fleets/list") == []
    sky.api.post("backends/delete", {"backends_names": [cloud.TYPE]})


def test_the_time_to_come_up_does_not_run_while_the_server_is_down(sky, cloud, settings):
    settings.BOOT_TIME_LIMIT = timedelta(seconds=60)
    instance = launch_one(sky)
    sky.work(seconds=20)
    sky.jump(hours=1)
    assert not sky.answer(instance, runs_containers=False)
    sky.work(seconds=30, every=30)  # As far apart as a provider that hangs keeps its checks.
    assert fresh(instance).status == "provisioning"
    sky.work(seconds=60, every=30)
    assert (fresh(instance).termination_reason, cloud.machines()) == ("provisioning_timeout", [])
    assert "Its Docker engine does not answer" in fresh(instance).status_message


def test_a_machine_without_its_gpus_is_not_taken_and_one_with_them_keeps_its_offer(sky, cloud):
    instance = launch_one(sky, resources={"gpu": 1})
    sky.work(seconds=10)
    offer = fresh(instance).offer
    assert not sky.answer(instance, runs_containers=True)
    assert "It shows 0 of its 1 GPUs" in fresh(instance).status_message
    assert sky.answer(instance, runs_containers=True, gpus=1, memory_gb=3, disk_gb=1)
    assert (fresh(instance).status, fresh(instance).offer) == ("idle", offer)


def test_a_silent_machine_is_kept_while_it_may_return_and_marked_once_it_has_vanished(sky, cloud):
    sky.apply(nodes={"min": 0, "target": 3})
    sky.boot()
    returning, vanishing, dead = sky.instances()
    cloud.end(next(vm for vm in cloud.vms if vm.address == vanishing.hostname))
    sky.sweep_machines(times=5)  # No link holds them.
    sky.jump(minutes=6)
    assert sky.statuses() == ["idle", "idle"]
    assert (fresh(vanishing).termination_reason, fresh(dead).unreachable) == ("vanished", True)

    Launch.objects.update(waited=timedelta(minutes=22))
    sky.answer(returning, runs_containers=True)
    sky.work(seconds=20)
    assert (fresh(dead).termination_reason, fresh(returning).trouble) == ("unreachable", None)
    assert [vm.address for vm in cloud.machines()] == [returning.hostname]


def test_the_admin_shows_an_instances_machine_and_each_try(sky, cloud, admin, client):
    cloud.fail("launch", "no_capacity")
    instance = launch_one(sky)
    sky.work()
    client.force_login(admin)
    page = client.get(f"/admin/fleets/instance/{instance.id}/change/").text
    refused, launched = instance.launches.order_by("created_at")
    assert all(text in page for text in (escape(refused.failure), launched.machine_id, "an hour"))
    assert launched.machine_id in client.get("/admin/fleets/launch/").text
    assert launched.encrypted_key not in client.get(f"/admin/fleets/launch/{launched.id}/change/").text


def test_a_machine_that_a_refusal_made_is_taken_back_even_if_the_first_look_is_throttled(sky, cloud):
    launch_one(sky)
    cloud.fail("launch", "refusal_after")
    cloud.fail("find", "throttled")
    sky.work(seconds=20)
    assert (sky.statuses(), cloud.machines()) == (["provisioning"], cloud.vms[1:])


@pytest.mark.django_db(transaction=True)
def test_a_refusal_that_another_worker_has_overtaken_ends_no_machine(sky, cloud):
    def overtake():
        reconcile_machine(instance.id, now=sky.now)
        connection.close()
        cloud.fail("any", "fatal", times=2)

    instance = launch_one(sky)
    cloud.hook("before", "launch", overtake)
    with pytest.raises(Conflict):
        reconcile_machine(instance.id, now=sky.now)
    sky.work(seconds=20)
    assert (sky.statuses(), len(cloud.vms), len(cloud.machines())) == (["provisioning"], 1, 1)


def test_a_machine_whose_agent_answers_outlives_a_list_that_misses_it(sky, cloud, monkeypatch):
    instance = launch_one(sky)
    sky.boot()
    monkeypatch.setattr(backend_of(sky.account), "find", lambda ticket: None)
    sky.jump(minutes=10)
    assert fresh(instance).status == "idle"


@pytest.mark.parametrize(("how", "tries"), [("fatal", 3), ("throttled", 1)])
def test_a_backend_that_keeps_failing_does_not_use_up_the_tries(sky, cloud, start_cloud, how, tries):
    clouds = {"aws": cloud, "gcp": start_cloud("gcp")}
    connect(sky.api, clouds["gcp"])
    instance = launch_one(sky)
    broken = instance.offer.backend
    clouds[broken].fail("launch", how, times=1000)
    sky.work(seconds=150)
    backends = [launch.offer.backend for launch in instance.launches.order_by("created_at")]
    assert (backends[:-1], fresh(instance).status) == ([broken] * tries, "provisioning")
    assert backends[-1] != broken


def test_a_long_throttle_is_no_reason_for_a_dearer_offer(sky, cloud):
    instance = launch_one(sky, regions=["us-east-1"], availability_zones=["us-east-1a"])
    cheapest = instance.offer.price
    cloud.fail("launch", "throttled", times=MAX_THROTTLED_CALLS)
    sky.work(seconds=150)
    assert fresh(instance).status == "provisioning"
    assert [launch.offer.price for launch in instance.launches.all()] == [cheapest, cheapest]


def test_a_throttle_that_never_ends_is_tried_in_another_region_and_then_given_up(sky, cloud, settings):
    settings.MAX_OFFERS_TRIED = 2
    instance = launch_one(sky)
    cloud.fail("launch", "throttled", times=1000)
    sky.work(seconds=400)
    assert len({launch.offer.region for launch in instance.launches.all()}) == instance.launches.count() == 2
    assert fresh(instance).termination_reason == "no_offers"


def test_a_provider_that_hangs_gets_only_half_of_the_threads(sky, settings):
    settings.SLOW_THREADS = 4
    with calling(sky.account), calling(sky.account), pytest.raises(OutOfTurn), calling(sky.account):
        pass
    with calling(sky.account) as backend:
        assert backend.check()
