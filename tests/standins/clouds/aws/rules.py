"""What AWS refuses, and moto lets through."""

import time

from moto.ec2.models.instance_types import INSTANCE_TYPES

from tests.standins.clouds.aws.wire import Refusal

# The size of a bucket and what is added to it each second, from the EC2 Developer Guide.
BUCKETS = {
    "RunInstances": (5, 2),
    "TerminateInstances": (100, 5),
    "CreateVolume": (100, 5),
    "DeleteVolume": (100, 5),
}


class Buckets:
    def __init__(self):
        self._levels = {}

    def take(self, call):
        size, refill = BUCKETS.get(
            call.operation, (100, 20) if call.operation.startswith("Describe") else (50, 5)
        )
        key, now = (call.region, call.operation), time.monotonic()
        level, at = self._levels.get(key, (size, now))
        level = min(size, level + (now - at) * refill)
        self._levels[key] = (level - 1 if level >= 1 else level, now)
        return level >= 1


def require(condition, code, message):
    if not condition:
        raise Refusal(code, message)


def check_common(call):
    token = call.params.get("ClientToken", "")
    require(len(token) <= 64 and token.isascii(), "InvalidParameterValue", "The client token is invalid")
    values = sum(map(len, call.filters.values()))
    require(values <= 200, "FilterLimitExceeded", "The maximum number of filter values is 200")
    has_ids = any(name.endswith("Ids") for name in call.params)
    require(
        not (has_ids and "MaxResults" in call.params), "InvalidParameterCombination", "Ids cannot be paged"
    )
    for specification in call.params.get("TagSpecifications", ()):
        tags = specification.get("Tags", ())
        require(0 < len(tags) <= 50, "TagLimitExceeded", "A resource has 1 to 50 tags")
        for tag in tags:
            key = tag["Key"]
            fits = 0 < len(key) <= 128 and len(tag.get("Value", "")) <= 256
            require(fits and not key.lower().startswith("aws:"), "InvalidParameterValue", f"Bad tag '{key}'")


def check_machine(params, image):
    """The rules that need nothing but the request and its image."""
    name = params["InstanceType"]
    require(name in INSTANCE_TYPES, "InvalidParameterValue", f"Invalid value '{name}' for InstanceType.")
    kind = INSTANCE_TYPES[name]
    require(
        image["Architecture"] in kind["ProcessorInfo"]["SupportedArchitectures"],
        "InvalidParameterValue",
        "The architecture of the instance type does not match that of the AMI.",
    )
    require(
        len(params.get("UserData", "")) <= 21848, "InvalidParameterValue", "User data is over 16384 bytes"
    )
    root = image["BlockDeviceMappings"][0]
    for device in params.get("BlockDeviceMappings", ()):
        least = root["Ebs"]["VolumeSize"] if device["DeviceName"] == root["DeviceName"] else 1
        fits = least <= device["Ebs"]["VolumeSize"] <= 65536
        require(fits, "InvalidBlockDeviceMapping", f"Volume size is invalid, expect size >= {least}GB")
    if params.get("Placement", {}).get("GroupName"):
        can_join = "cluster" in kind["PlacementGroupInfo"]["SupportedStrategies"]
        require(can_join, "InvalidParameterCombination", f"Cluster placement groups do not support '{name}'.")
    _check_interfaces(params["NetworkInterfaces"], kind["NetworkInfo"])


def _check_interfaces(interfaces, network):
    def demand(condition, message):
        require(condition, "InvalidParameterCombination", message)

    places = [(it.get("NetworkCardIndex", 0), it["DeviceIndex"]) for it in interfaces]
    demand((0, 0) in places and len(set(places)) == len(places), "Each interface needs a place of its own.")
    cards = {card["NetworkCardIndex"]: card["InterfaceTypes"] for card in network["NetworkCards"]}
    kinds = [it.get("InterfaceType", "interface") for it in interfaces]
    for place, kind in zip(places, kinds, strict=True):
        demand(kind in cards.get(place[0], ()), f"Network card {place[0]} does not support '{kind}'.")
        demand((place, kind) != ((0, 0), "efa-only"), "The primary interface cannot be 'efa-only'.")
    most = network.get("EfaInfo", {}).get("MaximumEfaInterfaces", 0)
    demand(sum(kind != "interface" for kind in kinds) <= most, f"The type has at most {most} EFA interfaces.")
    demand(
        len(interfaces) == 1 or not any(it.get("AssociatePublicIpAddress") for it in interfaces),
        "The associatePublicIPAddress parameter cannot be specified with multiple network interfaces.",
    )


def check_reservation(params, zone, reservation):
    market = params.get("InstanceMarketOptions", {}).get("MarketType")
    if reservation is None:
        require(market != "capacity-block", "InvalidParameterValue", "A Capacity Block must be targeted.")
        return
    placement, is_block = params.get("Placement", {}), reservation["ReservationType"] == "capacity-block"
    group = reservation.get("PlacementGroupArn", "").partition("/")[2]
    wanted = (params["InstanceType"], zone, placement.get("Tenancy", "default"), market, "active")
    fields = [reservation[name] for name in ("InstanceType", "AvailabilityZone", "Tenancy")]
    require(
        wanted == (*fields, "capacity-block" if is_block else None, reservation["State"])
        and (placement.get("GroupName", "") == group or not (group or is_block)),
        "InvalidParameterValue",
        "The request does not match the attributes of the Capacity Reservation.",
    )
    has_room = reservation["AvailableInstanceCount"] > 0
    require(has_room, "ReservationCapacityExceeded", "The reservation has no capacity left for this request.")
