from datetime import timedelta

import pytest

from backends.calls import calling
from dstackd.core.changes import atomic_changes
from fleets.models.volumes import Volume
from fleets.volumes.claims import keep_volumes
from fleets.volumes.reconciler import due_volume_ids, reconcile_volume
from tests.fleets.volumes.yard import nudges
from tests.standins.clouds.base import AFTERTHOUGHTS
from tests.support.clouds import on_clouds, on_every_cloud


@on_every_cloud
def test_a_volume_gets_one_tagged_disk_in_its_zone_and_loses_it_when_deleted(yard, cloud, project):
    zone = cloud.zones(yard.region)[1]
    fields = {"region": yard.region.upper(), "availability_zone": zone.upper(), "size": "10.5GB"}
    with nudges() as sent:
        submitted = yard.submit(tags={"team": "vision"}, **fields)
    assert sent == {("process_volume", submitted["id"])}
    assert (submitted["status"], yard.facts().trouble, cloud.disks()) == (
        "submitted",
        "is not active yet",
        [],
    )

    with nudges() as sent:
        yard.sweep()

    volume = yard.get()
    disk = volume["provisioning_data"]
    assert sent == {("process_domain", str(project.id))}
    assert (volume["status"], [volume["volume_id"]]) == ("active", cloud.disks())
    assert (disk["availability_zone"], disk["size_gb"], yard.facts().region) == (zone, 11, yard.region)
    assert volume["configuration"]["region"] == yard.region.upper(), "or the client would see a change"
    assert 0.5 < disk["price"] < 2
    row = Volume.objects.get()
    assert row.cost(row.created_at + timedelta(days=30)) == pytest.approx(disk["price"], abs=1e-3)
    with calling(yard.account) as backend:
        assert [resource.token for resource in backend.inventory().resources] == [row.id]

    yard.delete()
    assert (yard.get()["status_message"], yard.facts().trouble) == ("Being deleted.", "is being deleted")
    yard.sweep()
    assert (yard.names(), cloud.disks()) == ([], [])
    row.refresh_from_db()
    assert row.cost(row.created_at + timedelta(days=30)) < 0.01


@on_every_cloud
def test_no_lost_answer_and_no_kill_doubles_a_disk_or_leaves_one(yard, cloud):
    def spoiled(action, how):
        cloud.fail(action, how)
        yard.sweep()

    mishaps = [
        *(
            lambda action, how=how: spoiled(action, how)
            for how in (*AFTERTHOUGHTS, "server_error", "throttled")
        ),
        *(lambda _, write=write: yard.sweep_and_die(at_write=write) for write in (0, 1)),
    ]
    for mishap in mishaps:
        yard.submit()
        mishap("create_volume")
        yard.sweep(seconds=60)
        volume = yard.get()
        assert (volume["status"], [volume["volume_id"]]) == ("active", cloud.disks())

        yard.delete()
        mishap("delete_volume")
        yard.sweep(seconds=60)
        assert (yard.names(), cloud.disks()) == ([], [])


def test_a_delete_amid_the_call_that_makes_the_disk_leaves_none(yard, cloud):
    yard.submit()
    assert yard.sweep_and_die(at_write=1)
    assert (len(cloud.disks()), yard.get()["volume_id"]) == (1, None)

    yard.delete()
    yard.sweep()

    assert (yard.names(), cloud.disks()) == ([], [])


def test_a_deletion_waits_for_a_disk_that_an_unanswered_call_may_still_make(yard, cloud):
    yard.submit()
    cloud.fail("create_volume", "server_error")
    yard.sweep()
    yard.delete()
    yard.wait(seconds=30)
    assert yard.names() == ["data"]

    row = Volume.objects.get()
    with calling(yard.account) as backend:
        cloud.add_disk(row.zone, 10, backend.ownership_tags(row.id))
    yard.wait(minutes=2)

    assert (yard.names(), cloud.disks()) == ([], [])


def test_a_volume_deleted_before_any_call_makes_none(yard, cloud):
    yard.submit()
    calls = len(cloud.calls)

    yard.delete()
    yard.sweep()

    assert (yard.names(), len(cloud.calls)) == ([], calls)


def test_a_failed_delete_says_why_and_is_repeated_until_the_provider_confirms(yard, cloud, api):
    yard.create()
    yard.delete()
    cloud.fail("delete_volume", "auth", times=3)
    for _ in range(3):
        yard.sweep(minutes=2)
        assert len(yard.get()["status_message"]) > len("Being deleted.")
    assert "Wait until it is deleted" in api.refused("volumes/create", yard.configuration()).message

    yard.sweep(minutes=2)

    assert (yard.names(), cloud.disks()) == ([], [])
    assert sum("will be repeated" in event for event in api.events()) == 1


@on_every_cloud
def test_a_volume_that_cannot_be_made_fails_with_the_cause_and_can_be_deleted(yard, cloud):
    cloud.fail("create_volume", "quota")
    for fields, cause in [({}, "exceeded"), ({"availability_zone": "nowhere"}, cloud.zones(yard.region)[0])]:
        volume = yard.create(**fields)
        assert (volume["status"], yard.facts().is_failed, cloud.disks()) == ("failed", True, [])
        assert cause in volume["status_message"].lower()
        yard.delete()
        yard.sweep()
        assert yard.names() == []


def test_a_refusal_fails_no_volume_while_an_earlier_call_may_have_worked(yard, cloud):
    yard.submit()
    cloud.fail("create_volume", "server_error")
    cloud.fail("create_volume", "fatal", times=100)
    yard.sweep()
    yard.sweep(seconds=5)
    assert yard.get()["status"] == "submitted"

    yard.sweep(minutes=10)
    assert yard.get()["status"] == "failed"


@on_every_cloud
def test_a_registered_disk_is_looked_up_and_never_deleted(yard, cloud, api):
    zone = cloud.zones(yard.region)[1]
    disk_id = cloud.add_disk(zone, 30)
    wrong = [
        ({"volume_id": "vol-0123456789abcdef0"}, "There is no disk"),
        ({"volume_id": disk_id, "size": "40GB"}, "has 30GB"),
        ({"volume_id": disk_id, "availability_zone": cloud.zones(yard.region)[0]}, f"is in {zone}"),
    ]
    for number, (fields, cause) in enumerate(wrong):
        assert cause in yard.create(f"wrong-{number}", **fields)["status_message"]

    volume = yard.create(volume_id=disk_id)

    disk = volume["provisioning_data"]
    assert (volume["status"], volume["external"]) == ("active", True)
    assert (disk["volume_id"], disk["size_gb"], disk["availability_zone"]) == (disk_id, 30, zone)
    again = yard.configuration("again", volume_id=disk_id)
    assert "is volume 'data' already" in api.refused("volumes/create", again).message
    api.post("volumes/delete", {"names": yard.names()})
    yard.sweep()
    assert (yard.names(), cloud.disks(), cloud.count("delete_volume")) == ([], [disk_id], 0)


def test_auto_clean_up_counts_from_the_last_use(yard, cloud):
    for name, duration in [("data", "1h"), ("zero", 0), ("off", "off"), ("unused", "1h")]:
        yard.create(name, auto_cleanup_duration=duration)
    allocation = yard.use(yard.add_instance()[0])
    yard.wait(hours=2)
    assert yard.names() == ["data", "zero", "off"]

    yard.release(allocation)
    yard.wait(minutes=59)
    assert "data" in yard.names()
    yard.wait(minutes=3)
    assert (yard.names(), len(cloud.disks())) == (["zero", "off"], 2)


def test_a_clean_up_that_a_launch_has_put_off_is_not_due_until_its_new_time(yard, project):
    yard.create(auto_cleanup_duration="1h")
    with atomic_changes() as changes:
        keep_volumes(changes, project.id, ["data"], now=yard.now + timedelta(minutes=30))
    yard.sweep(minutes=61)
    assert (yard.facts().trouble, due_volume_ids(yard.now)) == (None, [])
    yard.sweep(minutes=30)
    assert yard.facts().trouble == "is being deleted"


@on_clouds("runpod")
def test_a_pass_for_nothing_starts_no_clean_up_of_a_failed_volume(yard):
    failed = yard.create(volume_id="absent")
    reconcile_volume(failed["id"], now=yard.now)
    assert Volume.objects.values_list("status", "idle_since").get() == ("failed", None)
