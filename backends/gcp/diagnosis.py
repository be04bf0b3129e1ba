"""Trying an account without creating anything."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from backends.errors import BackendError, Fatal, Missing, NotAllowed
from backends.gcp import images
from backends.gcp.firewall import HOST, missing_rules
from backends.gcp.listings import usable_regions
from backends.gcp.names import name_in
from backends.gcp.networks import Unfit, main_subnet, subnets_of
from backends.gcp.permissions import needed_permissions
from backends.gcp.project import Project
from backends.protocol import Finding
from backends.resources import CpuArch


def check(project: Project) -> None:
    """Public images and a cluster's networks are left out: a backend is of use without some of them."""
    config = project.config
    _sign_in(project)
    for region in [*(config.regions or ()), *(config.subnetworks or ())]:
        _try_region(project, region)
    usable_regions(project)
    for kind in images.KINDS:
        images.own_image(project, kind)


def diagnose(project: Project) -> Iterator[Finding]:
    yield (signed_in := Finding.of("credentials", partial(_sign_in, project)))
    if not signed_in.is_ok:
        return
    config = project.config
    yield Finding.of("permissions", partial(_try_permissions, project))
    for kind in images.KINDS:
        yield Finding.of(f"{kind} image", partial(_try_image, project, kind))
    yield Finding.of("firewall", partial(_try_firewall, project))
    try:
        regions = config.regions or usable_regions(project)[0]
    except BackendError as error:
        yield Finding("network", False, str(error))
        return
    for region in regions:
        yield Finding.of(f"network in {region}", partial(_try_region, project, region))
    for vpc in [*(config.extra_vpcs or ()), *(config.roce_vpcs or ())]:
        yield Finding.of(f"cluster network {vpc}", partial(_try_cluster_network, project, vpc, regions))


def _sign_in(project: Project) -> str:
    project.memo.clear()
    try:
        project.api.call("Projects", "get")
    except Missing:
        raise Fatal(f"GCP has no project {project.id}. Fix `project_id`.") from None
    return f"Signed in to the project {project.id}."


def _try_permissions(project: Project) -> str:
    needed = needed_permissions(project.config)
    granted = project.api.granted(project.id, needed)
    if lacking := [permission for permission in needed if permission not in granted]:
        raise NotAllowed(f"Grant these on the project {project.id}: {', '.join(lacking)}.")
    return f"All {len(needed)} are granted."


def _try_image(project: Project, kind: str) -> str:
    return (images.own_image(project, kind) or images.public_image(project, kind, CpuArch.X86)).path


def _try_firewall(project: Project) -> str:
    is_shared = project.config.vpc_project_id is not None
    advice = f"The shared VPC's owner must let port 22, and each other, reach machines with the tag {HOST}."
    try:
        names = ", ".join(rule["name"] for rule in missing_rules(project, HOST))
    except NotAllowed:
        if not is_shared:
            raise
        return f"These credentials may not read the rules. {advice}"
    if not names:
        return "The rules exist."
    return f"The first launch creates {names}." + (f" It may lack the right. {advice}" if is_shared else "")


def _try_region(project: Project, region: str) -> str:
    zones = project.zones(region)
    return f"The subnet {name_in(main_subnet(project, region))}, in {len(zones)} zones."


def _try_cluster_network(project: Project, vpc: str, regions: list[str]) -> str:
    counts = []
    for region in regions:
        with suppress(Unfit):  # Few clusters span all regions.
            counts.append(f"{len(subnets_of(project, vpc, region))} in {region}")
    if not counts:
        raise Unfit(f"The VPC {vpc} has no usable subnet in any of the regions. Check its name, or add one.")
    return f"Subnets: {', '.join(counts)}."
