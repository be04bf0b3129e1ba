"""Elastic IPs. Allocating one takes no idempotency key, so they are always found by their tags."""

from collections.abc import Mapping
from uuid import UUID

from backends.aws.api import Api, where
from backends.aws.failures import ignoring, too_early_on
from backends.aws.tags import owned_by, tag_specifications, tags_of
from backends.protocol import Json, Ticket

ADDRESS_PRICE = 0.005  # In dollars an hour.


def describe_addresses(api: Api, region: str, conditions: Mapping[str, str]) -> list[Json]:
    return list(api.items(region, "ec2:DescribeAddresses", "Addresses", Filters=where(conditions)))


def attach_address(api: Api, server_id: UUID, ticket: Ticket, interface_id: str) -> str:
    """Go on from wherever an earlier call was cut off. Return the address."""
    region = ticket.region
    found = describe_addresses(api, region, owned_by(server_id, ticket.token))
    if not found:
        tags = tag_specifications(tags_of(ticket.request["run"]["TagSpecifications"][0]), "elastic-ip")
        found = [api.call(region, "ec2:AllocateAddress", Domain="vpc", TagSpecifications=tags)]
    # There are several if an answer was lost and the next look came too soon to show its address.
    chosen, *spares = sorted(found, key=lambda it: it.get("NetworkInterfaceId") != interface_id)
    for spare in spares:
        release_address(api, region, spare)
    if chosen.get("NetworkInterfaceId") != interface_id:
        with too_early_on("InvalidAllocationID.NotFound", "IncorrectInstanceState"):
            api.call(
                region,
                "ec2:AssociateAddress",
                AllocationId=chosen["AllocationId"],
                NetworkInterfaceId=interface_id,
            )
    return str(chosen["PublicIp"])


def release_address(api: Api, region: str, address: Json) -> None:
    if address.get("AssociationId"):
        with ignoring("InvalidAssociationID.NotFound"):
            api.call(region, "ec2:DisassociateAddress", AssociationId=address["AssociationId"])
    with too_early_on("InvalidIPAddress.InUse"), ignoring("InvalidAllocationID.NotFound"):
        api.call(region, "ec2:ReleaseAddress", AllocationId=address["AllocationId"])
