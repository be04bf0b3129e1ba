"""What the database has and the cloud does not, and volumes either way."""

from uuid import uuid4

from dstackd.core.nudges import Task
from fleets.models import Instance
from fleets.models.audit import Audit, Orphan
from fleets.models.volumes import Volume
from tests.fleets.audit.auditor import events, states
from tests.support.clouds import on_every_backend, on_every_cloud


@on_every_backend
def test_a_missing_or_stopped_machine_is_left_to_its_own_loop_at_once(auditor, cloud, nudges):
    deleted, stopped, _running, _unanswered = *(auditor.launch() for _ in range(3)), auditor.plan()
    cloud.end(auditor.vm_of(deleted))
    if cloud.TYPE in ("vastai", "kubernetes"):  # There a machine stops only for a reason.
        cloud.interrupt(auditor.vm_of(stopped))
    else:
        cloud.end(auditor.vm_of(stopped), "stopped")

    with nudges(Task.PROCESS_MACHINE) as woken:
        auditor.audit()

    doubted = {deleted.instance_id, stopped.instance_id}
    assert set(woken) == doubted
    assert set(Instance.objects.filter(machine_due_at=auditor.now).values_list("id", flat=True)) == doubted
    assert set(Instance.objects.values_list("status", flat=True)) == {"pending"}
    assert states() == {}


@on_every_cloud
def test_a_volume_is_reported_and_never_deleted(auditor, cloud):
    auditor.add_disk(auditor.add_volume("being-made", status="provisioning").id)
    auditor.add_disk(None)
    left = auditor.add_disk(auditor.add_volume("deleted", deleted_at=auditor.now).id)
    unknown = auditor.add_disk(uuid4())

    auditor.audit()
    auditor.audit(minutes_later=24 * 60)

    assert dict(Orphan.objects.values_list("resource_id", "is_traced")) == {left: True, unknown: False}
    assert all(orphan.price > 0 for orphan in Orphan.objects.all())
    ids = [str(orphan.id) for orphan in Orphan.objects.all()]
    assert "never deletes it" in auditor.api.refused("orphans/remove", {"ids": ids}).message

    auditor.add_volume("again", disk_id=unknown, is_external=True)
    auditor.audit()
    assert states() == {left: "found", unknown: "owned"}
    assert len(cloud.disks()) == 4


@on_every_cloud
def test_a_volume_whose_disk_is_missing_is_reported_once(auditor, cloud):
    lost = auditor.add_volume("lost", disk_id=auditor.add_disk(uuid4()))
    leaving = auditor.add_volume("leaving", disk_id=auditor.add_disk(uuid4()), is_deleting=True)
    auditor.add_volume("untagged", disk_id=auditor.add_disk(None), is_external=True)
    for volume in (lost, leaving):
        auditor.backend.delete_volume(auditor.backend.find_volume(volume.region, disk_id=volume.disk_id))

    auditor.audit()
    assert Audit.objects.values_list("missing_volume_ids", "error").get() == ([str(lost.id)], "")
    cloud.fail("other", "throttled", times=100)
    auditor.audit()
    assert Audit.objects.get().missing_volume_ids == [str(lost.id)]
    cloud.mend()
    auditor.audit()
    assert events("is missing") == [f"The volume's disk {lost.disk_id} is missing in {lost.region}"]
    assert auditor.api.events(target_volumes=[str(lost.id)]) == events("is missing")

    Volume.objects.filter(id=lost.id).update(deleted_at=auditor.now)
    auditor.audit()
    assert Audit.objects.get().missing_volume_ids == []
