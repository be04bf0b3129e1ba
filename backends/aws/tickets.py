"""From an order to the whole RunInstances request."""

import math
from collections.abc import Mapping, Sequence
from uuid import UUID

from backends.aws.api import Api
from backends.aws.config import AwsConfig
from backends.aws.images import Image, require_image, source_for, ubuntu
from backends.aws.instance_types import architecture_of, efa_cards, zones_with
from backends.aws.network import Network, balancer_subnets, find_gateway_network, find_network
from backends.aws.reservations import use_reservation
from backends.aws.security_groups import BEHIND_BALANCERS, FOR_GATEWAYS, FOR_HOSTS, admit, ensure_group
from backends.aws.tags import tag_specifications
from backends.boot import boot_script
from backends.capabilities import GatewayOrder
from backends.errors import Fatal, NoCapacity
from backends.matching import MIB_PER_GB
from backends.protocol import Json, Order, Ticket

SMALL_TYPE = "t3.small"
GATEWAY_DISK_GB = 20
_SPOT = {
    "MarketType": "spot",
    "SpotOptions": {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate"},
}


def host_ticket(api: Api, server_id: UUID, order: Order, tags: Mapping[str, str]) -> Ticket:
    offer, config = order.offer, api.config
    region, zone = offer.region, offer.availability_zone
    if (source := source_for(config, offer.hardware)) is None:
        raise Fatal(f"The backend has no image for {offer.instance_type}. Add one to `os_images`.")
    image, network = require_image(api, region, source), find_network(api, region)
    if zone is None or zone not in network.subnets:
        raise NoCapacity(f"The VPC {network.vpc_id} has no usable subnet in {zone}.")
    group_id = ensure_group(api, server_id, region, network.vpc_id, FOR_HOSTS)
    cards = efa_cards(api, region, offer.instance_type) if order.is_clustered else []

    disk_gb = math.ceil(offer.hardware.disk_mib / MIB_PER_GB)
    request = basic_request(offer.instance_type, image, disk_gb, tags) | profile_fields(config)
    request["UserData"] = boot_script(image.user, order.public_key)
    request["NetworkInterfaces"] = _interfaces(
        network.subnets[zone], group_id, cards, is_public=config.has_public_ips
    )
    request["Placement"] = {"GroupName": order.placement_group} if order.placement_group else {}
    if order.reservation:
        use_reservation(request, order.reservation)
    elif offer.spot:
        request["InstanceMarketOptions"] = _SPOT
    return _ticket(order.token, region, zone, image, request, {"is_public": config.has_public_ips})


def gateway_ticket(api: Api, server_id: UUID, order: GatewayOrder, tags: Mapping[str, str]) -> Ticket:
    region, instance_type = order.region, (order.instance_type or SMALL_TYPE).strip().lower()
    network = find_gateway_network(api, region, is_public=order.is_public)
    zone = zone_for(api, region, network, instance_type)
    if order.is_behind_balancer:
        balancer_subnets(network, zone)  # It fails before a machine is paid for.
    image = require_image(api, region, ubuntu(architecture_of(api, region, instance_type)))
    firewall = BEHIND_BALANCERS if order.is_behind_balancer else FOR_GATEWAYS
    group_id = ensure_group(api, server_id, region, network.vpc_id, firewall)
    # The hosts' rule for port 22 may have been narrowed to the server.
    admit(api, region, ensure_group(api, server_id, region, network.vpc_id, FOR_HOSTS), 22, source=group_id)
    request = basic_request(instance_type, image, GATEWAY_DISK_GB, tags)
    request["UserData"] = boot_script(image.user, order.public_key, needs_docker=False)
    request["NetworkInterfaces"] = _interfaces(network.subnets[zone], group_id, [], is_public=order.is_public)
    notes = {"is_public": order.is_public, "is_behind_balancer": order.is_behind_balancer}
    return _ticket(order.token, region, zone, image, request, notes | {"vpc_id": network.vpc_id})


def zone_for(api: Api, region: str, network: Network, instance_type: str) -> str:
    if not (offered := zones_with(api, region, instance_type)):
        raise Fatal(f"AWS has no instance type {instance_type[:40]!r} in {region}. Name another.")
    if zones := network.subnets.keys() & offered:
        return min(zones)
    raise NoCapacity(f"The VPC {network.vpc_id} has no usable subnet in a zone with {instance_type}.")


def basic_request(instance_type: str, image: Image, disk_gb: int, tags: Mapping[str, str]) -> Json:
    disk = {"VolumeSize": max(disk_gb, image.root_gb), "VolumeType": "gp3", "DeleteOnTermination": True}
    return {
        "ImageId": image.id,
        "InstanceType": instance_type,
        "MinCount": 1,
        "MaxCount": 1,
        "BlockDeviceMappings": [{"DeviceName": image.root_device, "Ebs": disk}],
        "MetadataOptions": {"HttpTokens": "required", "HttpPutResponseHopLimit": 1},
        "TagSpecifications": tag_specifications(tags, "instance", "volume"),
    }


def profile_fields(config: AwsConfig) -> Json:
    if not config.iam_instance_profile:
        return {}
    return {
        "IamInstanceProfile": {"Name": config.iam_instance_profile},
        # A job on a bridge network is one hop further from the profile's credentials.
        "MetadataOptions": {"HttpTokens": "required", "HttpPutResponseHopLimit": 2},
    }


def _interfaces(subnet_id: str, group_id: str, efa: Sequence[int], *, is_public: bool) -> list[Json]:
    shared = {"SubnetId": subnet_id, "Groups": [group_id], "DeleteOnTermination": True}
    primary = shared | {"DeviceIndex": 0} | ({"InterfaceType": "efa"} if 0 in efa else {})
    extras = [
        shared | {"DeviceIndex": 1, "NetworkCardIndex": card, "InterfaceType": "efa-only"}
        for card in efa
        if card != 0
    ]
    # With several interfaces AWS assigns no public address, and refuses to be asked for one.
    return [primary, *extras] if extras else [primary | {"AssociatePublicIpAddress": is_public}]


def _ticket(token: UUID, region: str, zone: str, image: Image, request: Json, notes: Json) -> Ticket:
    request["ClientToken"] = token.hex
    request["Placement"] = request.get("Placement", {}) | {"AvailabilityZone": zone}
    return Ticket(token, region, zone, image.user, {"run": request, **notes})


def needs_elastic_ip(ticket: Ticket) -> bool:
    return bool(ticket.request["is_public"]) and len(ticket.request["run"]["NetworkInterfaces"]) > 1
