"""EBS volumes."""

import re
from collections import Counter
from collections.abc import Mapping
from uuid import UUID

from backends.aws.api import Api, where
from backends.aws.failures import Rejected, ignoring, too_early_on
from backends.aws.instance_types import offered_zones
from backends.aws.machines import describe_instances, is_ending
from backends.aws.network import find_network
from backends.aws.regions import used_regions
from backends.aws.tags import is_owned, owned_by, tag_specifications
from backends.capabilities import Disk, DiskOrder, DiskState
from backends.errors import Fatal, Throttled
from backends.offers import HOURS_PER_MONTH
from backends.protocol import Json

# In dollars for a GB and a month, as in us-east-1. The catalogue has no prices for storage.
_PRICES = {"gp3": 0.08, "gp2": 0.10, "st1": 0.045, "sc1": 0.015}
_STATES = {
    "creating": DiskState.CREATING,
    "available": DiskState.READY,
    "in-use": DiskState.READY,
    "deleting": DiskState.LEAVING,
}
_DEVICE_LETTERS = "fghijklmnopqrstuvwxyz"


def volume_zones(api: Api, region: str) -> list[str]:
    """Those in which a machine can be launched, first the one that has the most types."""
    if region not in (regions := used_regions(api)):
        raise Fatal(f"The backend does not use the region {region[:40]!r}. It uses: {', '.join(regions)}.")
    types = Counter(zone for zones in offered_zones(api, region).values() for zone in zones)
    return sorted(find_network(api, region).subnets, key=lambda zone: (-types[zone], zone))


def create_volume(api: Api, order: DiskOrder, tags: Mapping[str, str]) -> Disk:
    volume = api.call(
        order.region,
        "ec2:CreateVolume",
        ClientToken=order.token.hex,
        AvailabilityZone=order.zone,
        Size=order.size_gb,
        VolumeType="gp3",
        TagSpecifications=tag_specifications(tags, "volume"),
    )
    return to_disk(volume, order.region)


def describe_volumes(api: Api, region: str, conditions: Mapping[str, str]) -> list[Json]:
    found = api.items(region, "ec2:DescribeVolumes", "Volumes", Filters=where(conditions), MaxResults=500)
    return [volume for volume in found if volume["State"] != "deleted"]


def find_by_id(api: Api, region: str, disk_id: str) -> Disk | None:
    volume = _describe_one(api, region, disk_id)
    return to_disk(volume, region) if volume else None


def find_by_token(api: Api, server_id: UUID, region: str, token: UUID) -> Disk | None:
    found = describe_volumes(api, region, owned_by(server_id, token))
    return to_disk(found[0], region) if found else None


def delete_volume(api: Api, server_id: UUID, disk: Disk) -> None:
    volume = _describe_one(api, disk.region, disk.id)
    if volume is None or volume["State"] == "deleting":
        return
    if not is_owned(volume, server_id):
        raise Fatal(f"The volume {disk.id} does not carry this server's id. Delete it in AWS.")
    with too_early_on("IncorrectState"), ignoring("InvalidVolume.NotFound"):
        api.call(disk.region, "ec2:DeleteVolume", VolumeId=disk.id)


def attach_volume(api: Api, disk: Disk, machine_id: str) -> None:
    found = describe_instances(api, disk.region, {"instance-id": machine_id})
    if not found or is_ending(found[0]):
        raise Fatal(f"The volume {disk.id} cannot be attached to {machine_id}, which is gone.")
    mapped = found[0].get("BlockDeviceMappings", ())
    taken = {re.sub(r"^(/dev/)?(sd|xvd)|[0-9]+$", "", it["DeviceName"]) for it in mapped}
    for letter in (letter for letter in _DEVICE_LETTERS if letter not in taken):
        try:
            with too_early_on("IncorrectState", "IncorrectInstanceState"):
                api.call(
                    disk.region,
                    "ec2:AttachVolume",
                    VolumeId=disk.id,
                    InstanceId=machine_id,
                    Device=f"/dev/sd{letter}",
                )
            return
        except Rejected as error:
            if error.code == "VolumeInUse":
                _require_attachment(api, disk, machine_id, error)
                return
            if "unixDevice" not in str(error):  # With it: another volume has just taken the name.
                raise
    raise Fatal(f"{machine_id} has no device name left for the volume {disk.id}.")


def _require_attachment(api: Api, disk: Disk, machine_id: str, refusal: Rejected) -> None:
    attachments = _attachments(_describe_one(api, disk.region, disk.id) or {})
    states = {it["InstanceId"]: it["State"] for it in attachments}
    if states.get(machine_id) in ("attaching", "attached"):
        return
    if set(states.values()) <= {"detaching"}:  # Also if the look is too early to show whose it is.
        raise Throttled(str(refusal))
    raise refusal


def detach_volume(api: Api, disk: Disk, machine_id: str, *, force: bool) -> None:
    # IncorrectState: it is attached to nothing.
    gone = (
        "IncorrectState",
        "InvalidAttachment.NotFound",
        "InvalidInstanceID.NotFound",
        "InvalidVolume.NotFound",
    )
    with ignoring(*gone):
        api.call(disk.region, "ec2:DetachVolume", VolumeId=disk.id, InstanceId=machine_id, Force=force)


def to_disk(volume: Json, region: str) -> Disk:
    state, rate = _STATES.get(volume["State"], DiskState.FAILED), _PRICES.get(volume["VolumeType"])
    return Disk(
        volume["VolumeId"],
        region,
        volume["AvailabilityZone"],
        volume["Size"],
        state,
        price=rate and rate * volume["Size"] / HOURS_PER_MONTH,
        message=f"AWS shows the volume as '{volume['State']}'." if state is DiskState.FAILED else "",
        devices={it["InstanceId"]: _paths(volume["VolumeId"], it) for it in _attachments(volume)},
        kind=volume["VolumeType"],
    )


def _describe_one(api: Api, region: str, disk_id: str) -> Json | None:
    if not re.fullmatch(r"vol-[0-9a-f]+", disk_id := disk_id.strip().lower()):  # A filter takes wildcards.
        return None
    return next(iter(describe_volumes(api, region, {"volume-id": disk_id})), None)


def _attachments(volume: Json) -> list[Json]:
    """One that a service of AWS's holds names no instance."""
    return [{"InstanceId": "aws"} | it for it in volume.get("Attachments", ()) if it["State"] != "detached"]


def _paths(disk_id: str, attachment: Json) -> tuple[str, ...]:
    """Nitro ignores the device's name, and gives the volume's id as the serial. Xen renames it."""
    if attachment["State"] != "attached" or "Device" not in attachment:
        return ()
    by_serial = f"/dev/disk/by-id/nvme-Amazon_Elastic_Block_Store_{disk_id.replace('-', '')}"
    return by_serial, re.sub(r"^(/dev/)?(sd|xvd)", "/dev/xvd", attachment["Device"])
