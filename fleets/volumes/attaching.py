"""Getting a volume's disk onto the machine of its attachment, and off it again."""

from datetime import timedelta

from backends.capabilities import Disk
from backends.errors import BackendError, Fatal
from dstackd.core.loops import OUTAGE
from dstackd.core.nudges import Task
from dstackd.core.text import storable
from fleets.decisions.volumes import ATTACH_TIME_LIMIT
from fleets.models import Allocation, Launch
from fleets.models.volumes import Attachment
from fleets.statuses import AttachmentStatus, Ending
from fleets.volumes.steps import GivenUp, Step


def attach(step: Step, attachment: Attachment) -> None:
    _discount_outage(step, attachment)
    error, hint = None, ""
    try:
        # Without a machine, its jobs are about to be told of its loss, which their `retry` may cover.
        if machine_id := _machine_id(attachment):
            with step.giving_up_if_refused():
                disk = _try_to_attach(step, machine_id)
            if devices := disk.devices.get(machine_id):
                _note_attached(step, attachment, list(devices))
                return
            hint = disk.message
    except BackendError as failure:
        error, hint = failure, str(failure)
    except GivenUp as cause:
        _fail_jobs(step, attachment, str(cause))
        return
    give_up_at = attachment.since + ATTACH_TIME_LIMIT
    if step.now < give_up_at:
        step.look_again(attachment.since, error, by=give_up_at)
    else:
        minutes = ATTACH_TIME_LIMIT // timedelta(minutes=1)
        _fail_jobs(step, attachment, f"It was not attached within {minutes} minutes. {hint}".strip())


def detach(step: Step, attachment: Attachment) -> None:
    machine_id = _machine_id(attachment)
    try:
        # The disk cannot be on a machine that is gone, or that it was never asked onto.
        if machine_id and machine_id == step.volume.machine_id and not _try_to_detach(step, attachment):
            step.look_again(attachment.since, by=attachment.force_at)
        else:
            _note_detached(step, attachment)
    except BackendError as error:
        step.look_again(attachment.since, error, by=attachment.force_at)


def _machine_id(attachment: Attachment) -> str | None:
    launches = Launch.objects.open().filter(instance_id=attachment.instance_id)
    return launches.values_list("machine_id", flat=True).first()


def _discount_outage(step: Step, attachment: Attachment) -> None:
    if step.volume.due_at and (lateness := step.now - step.volume.due_at) > OUTAGE:
        with step.writing(due_at=step.now):
            attachment.since += lateness
            attachment.save()


def _try_to_attach(step: Step, machine_id: str) -> Disk:
    """What a read shows against it counts as a refusal, since a read may lag behind an earlier call."""
    disk = _find(step)
    if strangers := set(disk.devices) - {step.volume.machine_id}:
        raise Fatal(f"Its disk is attached to the machine '{min(strangers)}'. Detach it there first.")
    if not disk.devices:
        with step.asking(machine_id=machine_id), step.attacher() as provider:
            provider.attach_volume(disk, machine_id)
        return _find(step)
    if machine_id not in disk.devices:
        step.leave_last_machine(disk)
    return disk


def _find(step: Step) -> Disk:
    # The volume stays active: to fail it would ask its user to delete a disk that may only be out of sight.
    if (disk := step.find()) is None:
        raise Fatal(f"Its disk '{step.volume.disk_id}' no longer exists in {step.volume.region}.")
    return disk


def _note_attached(step: Step, attachment: Attachment, devices: list[str]) -> None:
    with step.writing(due_at=None, unsettled_until=None, status_message="") as changes:
        attachment.status, attachment.since, attachment.devices = AttachmentStatus.ATTACHED, step.now, devices
        attachment.save()
        changes.record("Volume attached", step.volume, attachment.instance)
        changes.wake_link(attachment.instance_id)


def _fail_jobs(step: Step, attachment: Attachment, cause: str) -> None:
    """No agent has been given their workloads, so nothing has to be stopped."""
    message = storable(f"Cannot attach volume '{step.volume}'. {cause}")
    with step.writing(due_at=step.now) as changes:
        waiting = Allocation.objects.filter(id__in=attachment.claims.values("allocation"), ending="")
        for allocation_id, owner_id in waiting.values_list("id", "owner_id"):
            changes.nudge(Task.PROCESS_RUN, owner_id)
            changes.wake_followers(allocation_id)
        waiting.update(ending=Ending.VOLUME_ERROR, message=message)
        attachment.status, attachment.since = AttachmentStatus.DETACHING, step.now
        attachment.save()
        changes.record(message, step.volume, attachment.instance)
        changes.nudge(Task.PROCESS_VOLUME, step.volume.id)


def _try_to_detach(step: Step, attachment: Attachment) -> bool:
    """Return whether it is detached."""
    machine_id, disk = step.volume.machine_id, step.find()
    if disk is None or machine_id not in disk.devices:
        return not step.is_unsettled
    if step.is_unsettled:
        step.store(unsettled_until=None)
    is_overdue = attachment.force_at is not None and attachment.force_at <= step.now
    with step.attacher() as provider:
        provider.detach_volume(disk, machine_id, force=is_overdue and provider.CAN_FORCE_DETACH)
    disk = step.find()
    return disk is None or machine_id not in disk.devices


def _note_detached(step: Step, attachment: Attachment) -> None:
    volume = step.volume
    with step.writing(idle_since=step.now, unsettled_until=None, status_message="") as changes:
        changes.update(volume, due_at=volume.clean_up_at)
        for owner_id in attachment.claims.values_list("allocation__owner_id", flat=True):
            changes.nudge(Task.PROCESS_RUN, owner_id)
        changes.record("Volume detached", volume, attachment.instance)
        attachment.delete()
        changes.nudge(Task.PROCESS_DOMAIN, volume.project_id)
