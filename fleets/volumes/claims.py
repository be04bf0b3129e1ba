"""How allocations get volumes and give them back. This is all of volumes that the scheduler and runs use."""

from collections.abc import Collection
from datetime import datetime
from uuid import UUID

from django.utils import timezone

from dstackd.core.changes import Changes, Conflict
from dstackd.core.nudges import Task
from fleets.decisions.volumes import VolumeFacts, decide_end_of_wait
from fleets.models import Allocation
from fleets.models.volumes import Attachment, Mounting, Volume, VolumeClaim
from fleets.statuses import AttachmentStatus, VolumeStatus


def load_volumes(project_id: UUID, names: Collection[str]) -> dict[str, VolumeFacts]:
    if not names:
        return {}
    volumes = Volume.objects.existing().filter(project_id=project_id, name__in=names)
    rows = list(volumes.select_related("account", "attachment"))
    exclusive = [volume for volume in rows if volume.is_for_containers and not volume.is_shared]
    mountings = {
        it.volume_id: it for it in Mounting.objects.filter(volume__in=exclusive).select_related("instance")
    }
    return {volume.name: _as_facts(volume, mountings.get(volume.id)) for volume in rows}


def detaching_instance_ids(*project_ids: UUID) -> set[UUID]:
    detaching = Attachment.objects.filter(volume__project__in=project_ids, status=AttachmentStatus.DETACHING)
    return set(detaching.values_list("instance_id", flat=True))


def keep_volumes(changes: Changes, project_id: UUID, names: Collection[str], *, now: datetime) -> None:
    """Count this moment as use, so that no clean-up deletes what a machine is being started for."""
    idle = Volume.objects.existing().filter(project_id=project_id, name__in=names, idle_since__isnull=False)
    for volume in idle.filter(is_deleting=False, is_for_containers=False).locked(skip_held=True):
        changes.update(volume, idle_since=now)


def claim_volumes(changes: Changes, allocation: Allocation, volume_ids: Collection[UUID]) -> None:
    """Raise `Conflict` unless each is active, and free or in use on the allocation's own instance.

    Attachments are written at once, so that a second claim in the same pass finds them.
    """
    if not volume_ids:
        return
    # The caller holds instances, which a run that releases a volume takes second. To wait could deadlock.
    volumes = list(Volume.objects.existing().filter(id__in=volume_ids).locked(skip_held=True))
    if len(volumes) != len(set(volume_ids)) or any(volume.trouble for volume in volumes):
        raise Conflict(f"a volume of allocation {allocation.id}")
    attachments = Attachment.objects.in_bulk(volume_ids)
    for volume in volumes:
        if (attachment := attachments.get(volume.id)) is None:
            attachment = Attachment.objects.create(volume=volume, instance_id=allocation.instance_id)
            changes.update(volume, idle_since=None, due_at=timezone.now())
            changes.nudge(Task.PROCESS_VOLUME, volume.id)
        if (
            attachment.instance_id != allocation.instance_id
            or attachment.status == AttachmentStatus.DETACHING
        ):
            raise Conflict(f"volume {volume.id}")
        changes.create(VolumeClaim(attachment=attachment, allocation_id=allocation.id))


def release_volumes(
    changes: Changes, allocations: Collection[Allocation], *, force_at: datetime | None, now: datetime
) -> set[UUID]:
    """Detach what only these ended allocations use. Return the ids of those that must wait for that."""
    if not allocations:
        return set()
    ended_ids = {allocation.id for allocation in allocations}
    claims = VolumeClaim.objects.filter(allocation__in=ended_ids)
    volumes = Volume.objects.filter(id__in=claims.values("attachment")).locked().in_bulk()
    started_ids = {allocation.id for allocation in allocations if allocation.started_at}
    waiting_ids: set[UUID] = set()
    for attachment in Attachment.objects.filter(volume__in=volumes).prefetch_related("claims"):
        volume = volumes[attachment.volume_id]
        user_ids = {claim.allocation_id for claim in attachment.claims.all()}
        if user_ids & started_ids and not volume.was_used:
            changes.update(volume, was_used=True)
        if user_ids and user_ids <= ended_ids:
            _ask_to_detach(changes, volume, attachment, force_at, now)
            if now < decide_end_of_wait(attachment.since, attachment.force_at):
                waiting_ids |= user_ids
                continue
            why = (
                "The volume is still not detached. Its job ends, and its instance gets no others until it is"
            )
            changes.record(why, volume, attachment.instance)
        claims.filter(attachment=attachment).delete()
    return waiting_ids


def _ask_to_detach(
    changes: Changes, volume: Volume, attachment: Attachment, force_at: datetime | None, now: datetime
) -> None:
    earliest = min(filter(None, (attachment.force_at, force_at)), default=None)
    if attachment.status != AttachmentStatus.DETACHING:
        attachment.status, attachment.since, attachment.devices = AttachmentStatus.DETACHING, now, []
    elif earliest == attachment.force_at:
        return
    attachment.force_at = earliest
    attachment.save()
    changes.update(volume, due_at=now)
    changes.nudge(Task.PROCESS_VOLUME, volume.id)


def _as_facts(volume: Volume, mounting: Mounting | None) -> VolumeFacts:
    attachment: Attachment | None = getattr(volume, "attachment", None)
    user = attachment or mounting
    return VolumeFacts(
        id=volume.id,
        name=volume.name,
        backend=volume.account.name,
        region=volume.region,
        zone=volume.zone,
        disk_kind=volume.disk_kind,
        trouble=volume.trouble,
        is_failed=volume.status == VolumeStatus.FAILED,
        instance_id=user.instance_id if user else None,
        is_detaching=(attachment is not None and attachment.status == AttachmentStatus.DETACHING)
        or (mounting is not None and bool(mounting.instance.termination_reason)),
        disk_id=volume.disk_id,
        is_for_containers=volume.is_for_containers,
        is_shared=volume.is_shared,
        is_read_only=volume.spec.get("read_only", False),
    )
