"""The VPC of a region, and the subnet to use in each of its zones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from backends.aws.api import Api, where
from backends.aws.failures import Unusable
from backends.protocol import Json


@dataclass(frozen=True)
class Network:
    vpc_id: str
    subnets: Mapping[str, str]  # By zone. Never empty.


def find_network(api: Api, region: str) -> Network:
    """For hosts."""
    return _find(api, region, "public_ips", is_public=api.config.has_public_ips)


def find_gateway_network(api: Api, region: str, *, is_public: bool) -> Network:
    return _find(api, region, "public_ip", is_public=is_public)


def balancer_subnets(network: Network, zone: str | None) -> list[str]:
    """Of the machine's zone and of one more. AWS wants two, and bills an address in each."""
    if zone not in network.subnets or len(network.subnets) < 2:
        raise Unusable(
            f"A load balancer needs usable subnets in two zones, one of them {zone}, and the VPC "
            f"{network.vpc_id} has them in {', '.join(sorted(network.subnets))}. Add a subnet."
        )
    return [network.subnets[it] for it in sorted(network.subnets, key=lambda it: (it != zone, it))[:2]]


def _find(api: Api, region: str, field: str, *, is_public: bool) -> Network:
    """`field` is where the user has chosen `is_public`."""
    key = ("network", region, field, is_public)
    return api.memo.get(key, lambda: _fetch(api, region, field, is_public=is_public))


def _fetch(api: Api, region: str, field: str, *, is_public: bool) -> Network:
    vpc_id = _find_vpc(api, region)
    inside = where({"vpc-id": vpc_id})
    tables = list(api.items(region, "ec2:DescribeRouteTables", "RouteTables", Filters=inside))
    usable = [
        subnet
        for subnet in api.items(region, "ec2:DescribeSubnets", "Subnets", Filters=inside)
        if _is_ordinary(subnet, region)
        and any(_leads_out(route, is_public=is_public) for route in _routes_of(subnet, tables))
    ]
    if not usable:
        need = (
            f"a route to an internet gateway. Add one, or set `{field}: false`"
            if is_public
            else f"a default route to a NAT or transit gateway, which `{field}: false` needs. Add one"
        )
        raise Unusable(f"The VPC {vpc_id} in {region} has no subnet with {need}.")
    best_last = sorted(usable, key=_merit)
    return Network(vpc_id, {it["AvailabilityZone"]: it["SubnetId"] for it in best_last})


def _find_vpc(api: Api, region: str) -> str:
    config = api.config
    if vpc_id := (config.vpc_ids or {}).get(region):
        condition, wanted = {"vpc-id": vpc_id}, f"VPC {vpc_id}"
    elif config.vpc_name:
        condition, wanted = {"tag:Name": config.vpc_name}, f"VPC named '{config.vpc_name}'"
    elif config.default_vpcs is False:
        raise Unusable(f"`vpc_ids` has no VPC for {region}, and `default_vpcs` is false. Add one.")
    else:
        condition, wanted = {"is-default": "true"}, "default VPC"
    found = list(api.items(region, "ec2:DescribeVpcs", "Vpcs", Filters=where(condition)))
    if len(found) != 1:
        raise Unusable(
            f"{region} has {'more than one' if found else 'no'} {wanted}. "
            "Name one of its VPCs in `vpc_ids`, or leave the region out of `regions`."
        )
    return str(found[0]["VpcId"])


def _is_ordinary(subnet: Json, region: str) -> bool:
    """Local Zones, Wavelength Zones and Outposts have other prices than the catalogue's."""
    is_elsewhere = subnet["AvailabilityZone"][:-1] != region or subnet.get("OutpostArn")
    return not is_elsewhere and not subnet.get("Ipv6Native")


def _routes_of(subnet: Json, tables: Sequence[Json]) -> Sequence[Json]:
    main: Sequence[Json] = ()
    for table in tables:
        for association in table.get("Associations", ()):
            if association.get("SubnetId") == subnet["SubnetId"]:
                return list(table["Routes"])
            if association.get("Main"):
                main = table["Routes"]
    return main


def _leads_out(route: Json, *, is_public: bool) -> bool:
    if route.get("State") == "blackhole" or "DestinationCidrBlock" not in route:
        return False
    is_direct = str(route.get("GatewayId", "")).startswith("igw-")
    return is_direct if is_public else not is_direct and route["DestinationCidrBlock"] == "0.0.0.0/0"


def _merit(subnet: Json) -> tuple[bool, int, str]:
    """By size, and not by free addresses, so that a cluster's machines share a subnet."""
    prefix_length = int(subnet["CidrBlock"].partition("/")[2])
    return subnet["AvailableIpAddressCount"] > 0, -prefix_length, subnet["SubnetId"]
