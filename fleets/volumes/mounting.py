"""Volumes that a container mounts as it is made. No provider is called: each follows its instances."""

from collections.abc import Collection
from datetime import datetime, timedelta
from uuid import UUID

from dstackd.core.changes import Changes, Conflict
from dstackd.core.nudges import Task
from fleets.models import Instance
from fleets.models.volumes import Mounting, Volume
from fleets.statuses import InstanceStatus
from fleets.volumes.steps import Step

SAFETY_INTERVAL = timedelta(minutes=1)  # What a lost nudge can cost.


def mount_volumes(changes: Changes, wanted: Collection[tuple[UUID, Instance]], *, now: datetime) -> None:
    """Raise `Conflict` unless each volume is active, and shared or free."""
    if not wanted:
        return
    ids = {volume_id for volume_id, _ in wanted}
    # The caller holds instances, which a run that releases a volume takes second. To wait could deadlock.
    volumes = Volume.objects.existing().locked(skip_held=True).in_bulk(ids)
    for volume_id, instance in wanted:
        volume = volumes.get(volume_id)
        if volume is None or volume.trouble or not (volume.is_shared or volume.idle_since):
            raise Conflict(f"volume {volume_id}")
        changes.update(volume, idle_since=None, due_at=now + SAFETY_INTERVAL)
        changes.create(Mounting(volume=volume, instance=instance))
        changes.record("Volume is kept for an instance", volume, instance)


def follow_mountings(step: Step) -> None:
    volume = step.volume
    with step.writing(due_at=step.now + SAFETY_INTERVAL) as changes:
        mountings = list(volume.mountings.select_related("instance"))
        over = [mounting for mounting in mountings if not _may_have(mounting.instance, volume)]
        for mounting in over:
            changes.record("Volume released", volume, mounting.instance)
            changes.nudge(Task.PROCESS_DOMAIN, volume.project_id)
            mounting.delete()
        if len(over) == len(mountings):
            changes.update(volume, idle_since=step.now)
            changes.update(volume, due_at=volume.clean_up_at)


def _may_have(instance: Instance, volume: Volume) -> bool:
    """Until it is up, it may yet be launched anywhere."""
    if instance.status == InstanceStatus.TERMINATED:
        return False
    offer = instance.offer
    return (
        instance.told_at is None
        or offer is None
        or (offer.backend, offer.region) == (volume.account.name, volume.region)
    )
