"""Which subnets a machine joins."""

from collections import defaultdict
from typing import Any

from backends.errors import Fatal
from backends.gcp.machine_types import EXTRA_INTERFACES, ROCE_INTERFACES
from backends.gcp.names import name_in, path_of
from backends.gcp.project import Project
from backends.protocol import Json

_PURPOSES_FOR_MACHINES = ("", "PRIVATE", "PRIVATE_RFC_1918")


class Unfit(Fatal):
    """The network cannot take a machine in this region."""


def network_path(project: Project, vpc: str) -> str:
    return f"projects/{project.config.vpc_project}/global/networks/{vpc}"


def main_subnet(project: Project, region: str, *, is_public: bool | None = None) -> str:
    """Raises `Unfit` unless a machine in it can reach the internet. `is_public` is a gateway's own choice."""
    config = project.config
    needs_nat = config.needs_nat if is_public is None else config.checks_nat and not is_public
    subnets = subnets_of(project, config.vpc, region)
    if wanted := (config.subnetworks or {}).get(region):
        usable = ", ".join(map(name_in, subnets))
        if not (subnets := [subnet for subnet in subnets if name_in(subnet) == wanted]):
            raise Unfit(
                f"The VPC {config.vpc} has no usable subnet {wanted} in {region}. "
                f"Name one of these in `subnetworks`: {usable}."
            )
    if needs_nat and not (subnets := [it for it in subnets if _has_nat(project, region, it)]):
        field = "public_ips" if is_public is None else "public_ip"
        raise Unfit(
            f"The VPC {config.vpc} has no Cloud NAT for its subnet in {region}, so with `{field}: false` "
            "machines cannot reach the internet. Add one, or set `nat_check: false` if there is another way."
        )
    return subnets[0]


def main_interface(project: Project, region: str, *, is_public: bool | None = None) -> Json:
    interface = _interface(project, project.config.vpc, main_subnet(project, region, is_public=is_public))
    if project.config.has_public_ips if is_public is None else is_public:
        interface["access_configs"] = [{"name": "External NAT", "type_": "ONE_TO_ONE_NAT"}]
    return interface


def cluster_interfaces(project: Project, region: str, machine_type: str) -> list[Json]:
    config = project.config
    interfaces = [
        _interface(project, vpc, subnets_of(project, vpc, region)[0], nic_type="GVNIC")
        for vpc in (config.extra_vpcs or [])[: EXTRA_INTERFACES.get(machine_type, 0)]
    ]
    if config.roce_vpcs and (count := ROCE_INTERFACES.get(machine_type)):
        (vpc,) = config.roce_vpcs
        subnets = subnets_of(project, vpc, region)
        if len(subnets) < count:
            raise Unfit(
                f"{machine_type} needs {count} subnets of the RoCE VPC {vpc}, "
                f"which has {len(subnets)} in {region}. Add the others."
            )
        interfaces += [_interface(project, vpc, subnet, nic_type="MRDMA") for subnet in subnets[:count]]
    return interfaces


def subnets_of(project: Project, vpc: str, region: str) -> list[str]:
    """At least one, and in the same order for every node of a cluster."""
    if subnets := project.memo.get("subnets", lambda: _usable_subnets(project)).get((vpc, region)):
        return subnets
    raise Unfit(
        f"The project {project.config.vpc_project} has no VPC {vpc} with a subnet in {region} that these "
        "credentials may use. Check the name, add a subnet, or leave the region out of `regions`."
    )


def _interface(project: Project, vpc: str, subnet: str, **fields: str) -> Json:
    return {"network": network_path(project, vpc), "subnetwork": subnet, **fields}


def _usable_subnets(project: Project) -> dict[tuple[str, str], list[str]]:
    found = defaultdict(list)
    for subnet in project.api.every("Subnetworks", "list_usable", project=project.config.vpc_project):
        if subnet.purpose in _PURPOSES_FOR_MACHINES and subnet.stack_type != "IPV6_ONLY":
            path = path_of(subnet.subnetwork)
            found[name_in(subnet.network), path.split("/")[3]].append(path)
    return {place: sorted(paths) for place, paths in found.items()}


def _has_nat(project: Project, region: str, subnet: str) -> bool:
    config = project.config
    routers = project.memo.get(
        "routers", lambda: project.api.everywhere("Routers", project=config.vpc_project)
    )
    if region in routers.unseen:
        raise Unfit(routers.unseen[region])
    return any(
        _serves(nat, subnet)
        for router in routers.items
        if (name_in(router.network), name_in(router.region)) == (config.vpc, region)
        for nat in router.nats
    )


def _serves(nat: Any, subnet: str) -> bool:
    is_for_all = nat.source_subnetwork_ip_ranges_to_nat != "LIST_OF_SUBNETWORKS"
    return nat.type_ != "PRIVATE" and (
        is_for_all or any(path_of(it.name) == subnet for it in nat.subnetworks)
    )
