"""From `submitted` to `active`: making a volume's disk, or looking up the one that it registers."""

from math import ceil

from backends.calls import backend_of
from backends.capabilities import Disk, DiskOrder, DiskState
from backends.errors import BackendError
from dstackd.core.nudges import Task
from dstackd.core.text import quoted, storable
from fleets.statuses import VolumeStatus
from fleets.volumes.steps import GivenUp, Step


def provide_disk(step: Step) -> None:
    volume = step.volume
    try:
        disk = _look_up(step) if volume.is_external else _create(step)
        if disk is not None:
            _follow(step, disk)
        if volume.status != VolumeStatus.ACTIVE:
            step.look_again(volume.created_at)
    except BackendError as error:
        step.look_again(volume.created_at, error)
    except GivenUp as cause:
        with step.writing(due_at=None, status_message=storable(str(cause))) as changes:
            changes.transition(volume, VolumeStatus.FAILED, why=str(cause))
            changes.nudge(Task.PROCESS_DOMAIN, volume.project_id)


def _look_up(step: Step) -> Disk:
    wanted = step.volume.configuration
    with step.giving_up_if_refused():
        disk = step.find()
    if disk is None:
        raise GivenUp(
            f"There is no disk '{wanted.volume_id}' in {step.volume.region}. Check `{wanted.ID_FIELD}`."
        )
    if disk.zone and (wanted.availability_zone or disk.zone).lower() != disk.zone.lower():
        raise GivenUp(f"The disk '{disk.id}' is in {disk.zone}. Correct or remove `availability_zone`.")
    if wanted.size is not None and ceil(wanted.size) != disk.size_gb:
        raise GivenUp(f"The disk '{disk.id}' has {disk.size_gb}GB, and is not resized. Remove `size`.")
    return disk


def _create(step: Step) -> Disk | None:
    """Return the disk as the provider lists it. None: not yet."""
    volume, wanted = step.volume, step.volume.configuration
    assert wanted.size is not None, "it was admitted"
    if volume.may_own_disk and (disk := step.find()):
        return disk
    if step.is_unsettled and not backend_of(volume.account).HAS_IDEMPOTENCY_KEY:
        return None
    with step.giving_up_if_refused():
        zone = volume.zone or _choose_zone(step)
    order = DiskOrder(
        volume.id, volume.name, volume.region, zone, ceil(wanted.size), wanted.tags or {}, wanted.options
    )
    try:
        with (
            step.giving_up_if_refused(),
            step.asking(zone=zone, is_zoneless=not zone),
            step.provider() as provider,
        ):
            answer = provider.create_volume(order)
    except GivenUp:
        if disk := step.find():  # A refusal can come from a proxy, after the call has got through.
            return disk
        raise
    _check_state(answer)
    return step.find()


def _choose_zone(step: Step) -> str:
    region, wanted = step.volume.region, step.volume.configuration.availability_zone
    with step.provider() as provider:
        zones = provider.volume_zones(region)
    if not zones:
        raise GivenUp(f"The backend '{step.volume.account}' can use no zone in '{region}'. Check `region`.")
    for zone in zones:
        if wanted is None or wanted.lower() == zone.lower():
            return zone
    raise GivenUp(f"A volume in {region} cannot be in the zone '{wanted}'. Use one of {quoted(zones)}.")


def _follow(step: Step, disk: Disk) -> None:
    volume = step.volume
    facts = {"disk_id": disk.id, "zone": disk.zone, "size_gb": disk.size_gb, "price": disk.price}
    with step.writing(
        unsettled_until=None, disk_kind=disk.kind, is_shared=disk.is_shared, **facts
    ) as changes:
        if disk.state is DiskState.READY:
            changes.transition(volume, VolumeStatus.ACTIVE, status_message="", idle_since=step.now)
            changes.update(volume, due_at=volume.clean_up_at)
            changes.nudge(Task.PROCESS_DOMAIN, volume.project_id)
        elif disk.state is DiskState.CREATING and volume.status == VolumeStatus.SUBMITTED:
            changes.transition(volume, VolumeStatus.PROVISIONING)
    _check_state(disk)


def _check_state(disk: Disk) -> None:
    if disk.state in (DiskState.FAILED, DiskState.LEAVING):
        what = "has failed" if disk.state is DiskState.FAILED else "is being deleted"
        raise GivenUp(f"The disk '{disk.id}' {what} at its provider. {disk.message}".strip())
