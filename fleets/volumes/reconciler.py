"""The volume loop: a volume's disk follows its row, and its attachment or its mountings."""

from datetime import datetime
from uuid import UUID

from django.db.models import QuerySet

from dstackd.core.alarms import nudge_at
from dstackd.core.nudges import Task
from dstackd.core.prepared import prepared
from fleets.models.volumes import Attachment, Volume
from fleets.statuses import AttachmentStatus, VolumeStatus
from fleets.volumes.attaching import attach, detach
from fleets.volumes.creation import provide_disk
from fleets.volumes.deletion import clean_up_if_due, delete_disk
from fleets.volumes.mounting import follow_mountings
from fleets.volumes.steps import Step


@prepared
def due_volume_ids(now: datetime) -> QuerySet[Volume, UUID]:
    return Volume.objects.filter(due_at__lte=now).values_list("id", flat=True)


def reconcile_volume(volume_id: UUID, *, now: datetime) -> None:
    for volume in Volume.objects.existing().filter(id=volume_id).select_related("account", "attachment"):
        _take(Step(volume, now), getattr(volume, "attachment", None))
        if volume.due_at is not None:
            nudge_at(Task.PROCESS_VOLUME, volume.id, volume.due_at)


def _take(step: Step, attachment: Attachment | None) -> None:
    volume = step.volume
    if volume.is_deleting:
        delete_disk(step)
    elif volume.status in (VolumeStatus.SUBMITTED, VolumeStatus.PROVISIONING):
        provide_disk(step)
    elif volume.status == VolumeStatus.FAILED:
        return
    elif volume.is_for_containers and volume.idle_since is None:
        follow_mountings(step)
    elif attachment is None:
        clean_up_if_due(step)
    elif attachment.status == AttachmentStatus.ATTACHING:
        attach(step, attachment)
    elif attachment.status == AttachmentStatus.DETACHING:
        detach(step, attachment)
