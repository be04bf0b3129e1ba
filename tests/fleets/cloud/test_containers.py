"""Launching where the machine is a container, has no idempotency key, or stands behind a jump host."""

from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import pytest

from backends.calls import backend_of
from backends.protocol import CALL_TIMEOUT, Jump
from dstackd.core.ssh_keys import generate_key_pair
from fleets.models import Instance, Launch
from tests.fleets.cloud.orders import IMAGE, ending_of, fresh, outlast_read_lag, submit
from tests.support.clouds import on_clouds, on_clouds_with, on_clouds_without

GIVING_UP = (86, "dstackd: The image has no sshd.\n")


def tell(monkeypatch, sky, **fields):
    """From now on the backend says this of each machine that it finds."""
    backend = backend_of(sky.account)
    find = type(backend).find
    monkeypatch.setattr(backend, "find", lambda ticket: replace(find(backend, ticket), **fields))


@on_clouds_with("containers")
def test_a_registrys_password_reaches_the_provider_and_is_kept_nowhere_else(sky, cloud):
    run, (instance,) = submit(sky, registry_auth={"username": "robot", "password": "pull-s3cret"})
    sky.work()
    (vm,) = cloud.machines()
    assert (vm.image, vm.login) == (IMAGE, ("robot", "pull-s3cret"))
    assert "pull-s3cret" not in str([*Launch.objects.values(), *sky.api.events()])
    assert instance.launches.get().encrypted_secrets

    sky.api.stop(run)
    outlast_read_lag(sky)
    assert Launch.objects.values_list("encrypted_secrets", "encrypted_key").get() == ("", "")
    assert list(cloud.leftovers()) == []


@on_clouds("runpod")
def test_what_a_refused_launch_has_left_is_removed(sky, cloud):
    cloud.fail("launch", "fatal", times=100)
    run, _ = submit(sky, registry_auth={"username": "robot", "password": "pull-s3cret"})
    sky.work(seconds=10)
    assert ending_of(sky, run)[0] == "failed_to_start_due_to_no_capacity"
    assert (cloud.count("launch") > 1, list(cloud.leftovers())) == (True, [])


@on_clouds_without("idempotency_key")
def test_a_launch_without_an_answer_is_repeated_only_once_its_machine_can_no_longer_turn_up(sky, cloud):
    _, (instance,) = submit(sky)
    cloud.fail("launch", "server_error")
    sky.work(seconds=10)
    patience = backend_of(sky.account).READ_LAG + 2 * CALL_TIMEOUT
    sky.jump(seconds=patience.total_seconds() - 20)
    assert (cloud.count("launch"), cloud.vms) == (1, [])
    sky.work(seconds=30)
    assert (cloud.count("launch"), fresh(instance).status, instance.launches.count()) == (
        2,
        "provisioning",
        1,
    )


@on_clouds("runpod")
@pytest.mark.parametrize("is_answer_lost", [False, True])
def test_the_lag_of_the_lists_counts_from_a_slow_launchs_end(sky, cloud, monkeypatch, is_answer_lost):
    _, (instance,) = submit(sky)
    monkeypatch.setattr(backend_of(sky.account), "find", lambda ticket: None)
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("fleets.cloud.passes.time", clock)
    cloud.hook("after", "launch", lambda: setattr(clock, "monotonic", lambda: 90))
    cloud.fail("launch", "drop_after", times=is_answer_lost)
    sky.work()
    sky.jump(seconds=105)
    assert ([launch.failure for launch in instance.launches.all()], len(cloud.vms)) == ([""], 1)


@on_clouds("runpod")
def test_a_fleet_that_gets_blocks_during_a_launch_still_runs_the_job_there(sky, cloud):
    cloud.is_slow = True
    run, _ = submit(sky, resources={"gpu": "24GB:1"})
    sky.work()
    sky.apply(blocks=2)
    cloud.catch_up()
    sky.work(seconds=10)
    sky.boot()
    assert sky.workload(run)["gpus"] == [0]


@on_clouds("runpod")
def test_a_twin_that_turns_up_late_is_ended_and_the_machine_in_use_is_kept(sky, cloud, monkeypatch):
    _, (instance,) = submit(sky)
    cloud.fail("launch", "drop_after")
    with monkeypatch.context() as unlisted:
        unlisted.setattr(backend_of(sky.account), "find", lambda ticket: None)
        sky.work()
        sky.jump(minutes=6)
    twin, used = cloud.machines()
    sky.work(seconds=20)
    assert (twin.state, cloud.machines(), fresh(instance).hostname) == ("gone", [used], used.address)


@on_clouds("vastai")
def test_a_losing_bid_is_cleaned_up_and_the_next_offer_is_tried_at_once(sky, cloud):
    _, (instance,) = submit(sky, spot_policy="spot")
    cloud.hook("after", "launch", lambda: cloud.interrupt(cloud.vms[0]))
    sky.work(seconds=10)
    lost, won = instance.launches.order_by("created_at")
    assert (lost.machine_id, lost.failure_kind) == (cloud.vms[0].id, "no_capacity")
    assert ([vm.id for vm in cloud.machines()], fresh(instance).status) == ([won.machine_id], "provisioning")


@on_clouds("vastai")
def test_a_bad_image_ends_the_job_with_the_cause_and_costs_no_second_machine(sky, cloud):
    unpulled, _ = submit(sky, image="team/missing:1")
    bare, (instance,) = submit(sky)
    sky.work()
    assert fresh(instance).status == "provisioning"
    (vm,) = (vm for vm in cloud.vms if vm.image == IMAGE)
    cloud.hosts.endings[vm.id] = GIVING_UP
    sky.work(seconds=20)
    for run, cause in ((unpulled, "team/missing:1"), (bare, "The image has no sshd.")):
        reason, message = ending_of(sky, run)
        assert (reason, cause in message) == ("creating_container_error", True)
    assert (len(cloud.vms), cloud.machines()) == (2, [])


@on_clouds("runpod")
def test_the_providers_words_for_a_slow_start_reach_the_job(sky, cloud, monkeypatch, settings):
    settings.BOOT_TIME_LIMIT = timedelta(seconds=30)
    monkeypatch.setattr(backend_of(sky.account), "LEAST_BOOT_TIME_LIMIT", timedelta())
    cloud.is_slow = True
    tell(monkeypatch, sky, message="Pulling layer 3 of 40.")
    run, (instance,) = submit(sky)
    sky.work(seconds=10)
    assert fresh(instance).status_message == "Pulling layer 3 of 40."
    sky.work(seconds=30)
    reason, message = ending_of(sky, run)
    assert reason == "waiting_instance_limit_exceeded"
    assert message.startswith("It was not up within")
    assert message.endswith("Pulling layer 3 of 40.")


@on_clouds("kubernetes")
def test_a_pod_that_no_node_takes_is_tried_once_in_each_place_and_the_job_says_why(sky, cloud):
    cloud.sold_out = {(None, cloud.BIG)}
    run, (instance,) = submit(sky, resources={"gpu": "H100:1"})
    sky.work(seconds=20)
    reason, message = ending_of(sky, run)
    assert (reason, "nodes are available" in message) == ("failed_to_start_due_to_no_capacity", True)
    assert sorted(launch.offer.region for launch in instance.launches.all()) == sorted(cloud.REGIONS)
    assert cloud.machines() == []


@on_clouds("kubernetes")
def test_a_pod_is_reached_through_its_jump_host_and_its_eviction_is_the_jobs_reason(sky, cloud):
    run, (instance,) = submit(sky)
    sky.boot()
    sky.start(run)
    launch = instance.launches.get()
    jump, route = backend_of(sky.account).find(launch.ticket).jump, fresh(instance).route
    assert (route.jump.hostname, route.jump.port, route.jump.user) == (jump.hostname, jump.port, jump.user)
    assert route.host.hostname == cloud.vms[-1].address

    cloud.interrupt(cloud.vms[-1])
    told = backend_of(sky.account).find(launch.ticket).message
    sky.sweep_machines(times=5)  # No link holds it.
    sky.work(seconds=10)
    reason, message = ending_of(sky, run)
    assert (reason, told in message, "spot" in message) == ("interrupted_by_no_capacity", True, False)


@on_clouds("runpod")
def test_another_port_and_a_jump_host_that_is_made_anew_are_followed(sky, cloud, monkeypatch):
    _, (instance,) = submit(sky)
    sky.work()
    cloud.vms[0].port += 1
    sky.work(seconds=10)
    assert fresh(instance).route.host.port == cloud.vms[0].port

    old, new = (Jump("192.0.2.200", 30022, "root", generate_key_pair("jump").private) for _ in range(2))
    Instance.objects.update(host_keys={"host": "a", "jump": "b"})
    for jump, pinned in ((old, {"host", "jump"}), (replace(old, port=1), {"host", "jump"}), (new, {"host"})):
        tell(monkeypatch, sky, jump=jump)
        sky.work(seconds=10)
        assert (fresh(instance).route.jump.port, set(fresh(instance).host_keys)) == (jump.port, pinned)
