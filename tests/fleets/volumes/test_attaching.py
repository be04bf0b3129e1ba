from datetime import timedelta

import pytest

from backends.calls import calling
from dstackd.core.changes import Conflict
from fleets.models import Allocation, Launch
from fleets.models.volumes import Attachment
from fleets.volumes.claims import detaching_instance_ids
from tests.core.racing import at_once
from tests.fleets.volumes.yard import nudges
from tests.support.clouds import on_every_cloud


@pytest.fixture
def machine(yard):
    """An instance and its machine, beside the active volume `data`."""
    yard.create()
    return yard.add_instance()


def failure_of(allocation):
    allocation.refresh_from_db()
    assert allocation.ending == "volume_error"
    return allocation.message


def attach_by_hand(yard, vm):
    with calling(yard.account) as backend:
        backend.attach_volume(backend.find_volume(yard.region, disk_id=yard.get()["volume_id"]), vm.id)


@on_every_cloud
def test_the_agent_gets_a_workload_once_all_its_volumes_are_attached(yard, cloud, machine, project):
    instance, vm = machine
    yard.create("more")
    allocation = yard.claim(instance, "data", "more")
    assert (yard.assignment(allocation), yard.facts().instance_id) == (None, instance.id)
    cloud.fail("attach", "throttled")
    yard.sweep()
    assert (len(vm.volumes), yard.assignment(allocation)) == (1, None)

    yard.sweep(seconds=30)

    devices = yard.assignment(allocation)["workload"]["devices"]
    for volume in (yard.get("data"), yard.get("more")):
        assert vm.volumes[volume["volume_id"]] in devices[volume["id"]]["paths"]
        assert volume["attachments"][0]["instance"]["name"] == instance.name

    assert yard.release(allocation)
    assert (yard.facts().is_detaching, detaching_instance_ids(project.id)) == (True, {instance.id})
    with nudges() as sent:
        yard.sweep()
    assert sent == {("process_run", str(allocation.owner_id)), ("process_domain", str(project.id))}
    assert not yard.release(allocation)
    assert (vm.volumes, yard.facts().instance_id, detaching_instance_ids(project.id)) == ({}, None, set())


def test_only_a_disk_that_the_server_made_and_nobody_used_is_new(yard, cloud, machine):
    instance, vm = machine
    yard.create("theirs", volume_id=cloud.add_disk(vm.zone, 10))
    told = []
    for _ in range(2):
        allocation = yard.claim(instance, "data", "theirs")
        yard.sweep()
        devices = yard.assignment(allocation)["workload"]["devices"]
        told.append([devices[yard.get(name)["id"]]["is_new"] for name in ("data", "theirs")])
        yard.release(allocation)
        yard.sweep()

    assert told == [[True, False], [False, False]]


def test_jobs_on_one_instance_share_a_volume_until_the_last_ends(yard, cloud, machine):
    instance, vm = machine
    first, second = yard.claim(instance, count=2)
    yard.sweep()
    third = yard.claim(instance)
    assert all(map(yard.assignment, (first, second, third)))

    assert [yard.release(first), yard.release(third), yard.release(first)] == [False] * 3
    yard.sweep()
    assert (len(vm.volumes), cloud.count("attach")) == (1, 1)
    assert yard.release(second)
    yard.sweep()
    assert vm.volumes == {}


def test_only_an_active_volume_that_is_free_or_here_can_be_claimed(yard, machine, api):
    instance, _ = machine
    yard.create("leaving")
    yard.delete("leaving")
    yard.submit("early")
    allocation = yard.claim(instance)
    for where, name in [(instance, "leaving"), (instance, "early"), (yard.add_instance()[0], "data")]:
        with pytest.raises(Conflict):
            yard.claim(where, name)
    refusal = api.refused("volumes/delete", {"names": ["early", "data"]}).message
    assert f"'data' is in use on instance '{instance.name}'" in refusal
    assert yard.facts("early").trouble == "is not active yet"

    yard.release(allocation)
    with pytest.raises(Conflict):
        yard.claim(instance)


@pytest.mark.django_db(transaction=True)
def test_of_two_claims_and_a_delete_at_once_only_one_wins(yard, machine, api):
    instances = [machine[0], yard.add_instance()[0]]

    def claims(instance, name):
        try:
            return bool(yard.claim(instance, name))
        except Conflict:
            return False

    for name in ("one", "two", "three"):
        yard.create(name)
        calls = [lambda instance=instance, name=name: claims(instance, name) for instance in instances]
        calls.append(lambda name=name: api.request("volumes/delete", {"names": [name]}).status == 200)
        assert sum(at_once(calls)) == 1


def test_a_job_that_is_stopped_before_its_volume_is_attached_still_ends(yard, cloud, machine):
    allocation = yard.claim(machine[0])

    Allocation.objects.update(desired="stop")

    assert yard.assignment(allocation) == {"desired": "stop", "workload": None, "output_offset": 0}
    assert yard.release(allocation)
    yard.sweep()
    assert (yard.release(allocation), cloud.count("attach")) == (False, 0)


@on_every_cloud
def test_no_lost_answer_and_no_kill_loses_track_of_an_attachment(yard, cloud, machine):
    def spoiled(action, how):
        cloud.fail(action, how)
        yard.sweep()

    instance, vm = machine
    mishaps = [
        *(
            lambda action, how=how: spoiled(action, how)
            for how in ("error_after", "drop_after", "server_error")
        ),
        *(lambda _, write=write: yard.sweep_and_die(at_write=write) for write in (0, 1)),
    ]
    for mishap in mishaps:
        allocation = yard.claim(instance)
        mishap("attach")
        yard.sweep(seconds=60)
        assert (bool(yard.assignment(allocation)), len(vm.volumes)) == (True, 1)

        yard.release(allocation)
        mishap("detach")
        yard.sweep(seconds=60)
        assert (yard.release(allocation), vm.volumes) == (False, {})


@pytest.mark.parametrize("how", ["auth", "refusal_after"])
def test_a_refused_attach_ends_its_jobs_and_frees_the_volume(yard, cloud, machine, how):
    instance, vm = machine
    allocations = yard.claim(instance, count=2)
    cloud.fail("attach", how)

    with nudges() as sent:
        yard.sweep()

    for allocation in allocations:
        assert failure_of(allocation).startswith("Cannot attach volume 'data'. ")
        assert ("process_run", str(allocation.owner_id)) in sent
    yard.sweep()
    assert (vm.volumes, yard.facts().instance_id, yard.facts().trouble) == ({}, None, None)


def test_attaching_has_a_time_limit_that_an_outage_of_the_server_does_not_use_up(yard, cloud, machine):
    allocation = yard.claim(machine[0])
    cloud.fail("attach", "server_error", times=100)
    yard.sweep(hours=1)
    yard.wait(minutes=4)
    assert not Allocation.objects.get().ending

    yard.wait(minutes=2)

    assert "not attached within 5 minutes" in failure_of(allocation)


def test_a_disk_that_is_gone_or_on_anothers_machine_is_named_and_left(yard, cloud, machine):
    instance, _ = machine
    stranger = cloud.add_machine({})
    attach_by_hand(yard, stranger)
    allocation = yard.claim(instance)
    yard.wait(seconds=1)
    assert f"attached to the machine '{stranger.id}'" in failure_of(allocation)
    yard.wait(seconds=1)
    assert len(stranger.volumes) == 1

    with calling(yard.account) as backend:
        disk = backend.find_volume(yard.region, disk_id=yard.get()["volume_id"])
        backend.detach_volume(disk, stranger.id, force=False)
        backend.delete_volume(disk)
    allocation = yard.claim(instance)
    yard.wait(seconds=1)
    assert "no longer exists" in failure_of(allocation)


def test_an_attach_that_lands_late_is_undone(yard, cloud, machine):
    instance, vm = machine
    allocation = yard.claim(instance)
    cloud.fail("attach", "server_error")
    yard.sweep()
    yard.release(allocation)
    yard.wait(seconds=30)
    assert yard.facts().is_detaching, "the call may still take effect"
    yard.sweep(minutes=10)
    assert yard.facts().instance_id is None

    attach_by_hand(yard, vm)
    other, other_vm = yard.add_instance()
    allocation = yard.claim(other)
    yard.wait(minutes=3)

    assert (bool(yard.assignment(allocation)), len(vm.volumes), len(other_vm.volumes)) == (True, 0, 1)


def test_detaching_is_forced_only_when_due_and_an_abort_brings_that_forward(yard, cloud, machine):
    instance, vm = machine
    allocation = yard.use(instance)
    cloud.is_slow = True
    for force_at in (None, yard.now + timedelta(hours=1)):
        assert yard.release(allocation, force_at=force_at)
        yard.sweep(minutes=1)
        assert len(vm.volumes) == 1

    yard.release(allocation, force_at=yard.now)
    yard.release(allocation, force_at=yard.now + timedelta(hours=1))
    yard.sweep()

    assert (vm.volumes, yard.release(allocation)) == ({}, False)


@pytest.mark.parametrize("cloud", ["gcp"], indirect=True)
@pytest.mark.parametrize(("force_minutes", "wait_minutes"), [(5, 7), (None, 15)])
def test_without_force_a_job_ends_at_last_and_its_instance_waits(
    yard, cloud, machine, project, force_minutes, wait_minutes
):
    instance, _ = machine
    allocation = yard.use(instance)
    cloud.is_slow = True
    force_at = force_minutes and yard.now + timedelta(minutes=force_minutes)
    yard.release(allocation, force_at=force_at)
    yard.sweep(minutes=wait_minutes - 1)
    assert yard.release(allocation, force_at=force_at)

    yard.sweep(minutes=1)

    assert not yard.release(allocation, force_at=force_at)
    assert detaching_instance_ids(project.id) == {instance.id}
    cloud.catch_up()
    yard.sweep(minutes=1)
    assert not Attachment.objects.exists()


def test_the_volume_of_a_machine_that_is_gone_is_free_without_a_call(yard, cloud, machine):
    instance, vm = machine
    allocation = yard.use(instance)
    cloud.end(vm)
    Launch.objects.update(closed_at=yard.now)
    cloud.fail("any", "server_error", times=100)

    yard.release(allocation)
    yard.sweep()

    assert (yard.release(allocation), yard.facts().instance_id) == (False, None)
