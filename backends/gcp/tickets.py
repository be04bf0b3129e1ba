"""From an order to the request that launches its machine."""

import math
from collections.abc import Mapping
from uuid import UUID

from backends.boot import boot_script
from backends.capabilities import GatewayOrder
from backends.errors import Fatal
from backends.gcp import machine_types
from backends.gcp.firewall import GATEWAY, HOST, open_firewall
from backends.gcp.images import Image, image_for, public_image
from backends.gcp.names import SCOPE, is_name
from backends.gcp.networks import cluster_interfaces, main_interface
from backends.gcp.project import Project
from backends.gcp.reservations import consuming
from backends.matching import MIB_PER_GB
from backends.names import name_with_suffix
from backends.offers import Offer
from backends.protocol import Json, Order, Ticket
from backends.resources import CpuArch

GATEWAY_TYPE = "e2-small"
GATEWAY_DISK_GB = 20


def host_ticket(project: Project, order: Order) -> Ticket:
    offer, hardware = order.offer, order.offer.hardware
    if (zone := offer.availability_zone) is None:
        raise Fatal("A machine on GCP needs a zone.")
    labels = project.labels(order.token, order.tags)
    image = image_for(project, "nvidia" if hardware.gpus else "cpu", hardware.arch or CpuArch.X86)
    disk_gb = math.ceil(hardware.disk_mib / MIB_PER_GB)
    instance = _machine(project, order.token, order.name, zone, offer.instance_type, labels) | {
        "disks": [_boot_disk(zone, offer.instance_type, image, disk_gb, labels)],
        "network_interfaces": _interfaces(project, order, image),
        "metadata": _metadata(boot_script(image.user, order.public_key)),
        "tags": {"items": [HOST]},
        "guest_accelerators": _accelerators(offer, zone),
    }
    if order.placement_group:
        policy = f"projects/{project.id}/regions/{offer.region}/resourcePolicies/{order.placement_group}"
        instance["resource_policies"] = [policy]
    if order.reservation:
        instance = consuming(order.reservation, instance)
    instance["scheduling"] = _scheduling(order, is_collocated=bool(instance.get("resource_policies")))
    open_firewall(project, HOST)
    return Ticket(order.token, offer.region, zone, image.user, instance)


def gateway_ticket(project: Project, order: GatewayOrder) -> Ticket:
    if order.is_behind_balancer:
        raise Fatal("A gateway on GCP cannot be behind a load balancer. Use a `lets-encrypt` certificate.")
    token, region, labels = order.token, order.region, project.labels(order.token, order.tags)
    machine_type = (order.instance_type or GATEWAY_TYPE).strip().lower()
    zone, arch, has_gpus = _find_type(project, region, machine_type)
    image = public_image(project, "cpu", arch)
    can_migrate = machine_types.can_migrate(machine_type) and not has_gpus
    instance = _machine(project, token, order.name, zone, machine_type, labels) | {
        "disks": [_boot_disk(zone, machine_type, image, GATEWAY_DISK_GB, labels)],
        "network_interfaces": [main_interface(project, region, is_public=order.is_public)],
        "metadata": _metadata(boot_script(image.user, order.public_key, needs_docker=False)),
        "tags": {"items": [GATEWAY]},
        "scheduling": {"on_host_maintenance": "MIGRATE" if can_migrate else "TERMINATE"},
    }
    open_firewall(project, GATEWAY)
    return Ticket(token, region, zone, image.user, instance)


def _find_type(project: Project, region: str, machine_type: str) -> tuple[str, CpuArch, bool]:
    """The first zone that has it, its architecture, and whether it has GPUs."""
    zones = project.zones(region)
    if machine_type == GATEWAY_TYPE:
        return zones[0], CpuArch.X86, False
    for zone in zones if is_name(machine_type) else ():
        if (found := project.api.get("MachineTypes", zone=zone, machine_type=machine_type)) is not None:
            return (
                zone,
                CpuArch.ARM if found.architecture == "ARM64" else CpuArch.X86,
                bool(found.accelerators),
            )
    raise Fatal(f"GCP has no instance type {machine_type[:40]!r} in {region}. Name another.")


def _machine(
    project: Project, token: UUID, name: str, zone: str, machine_type: str, labels: Mapping[str, str]
) -> Json:
    account = project.config.vm_service_account
    return {
        "name": name_with_suffix(name, token.hex),
        "machine_type": f"zones/{zone}/machineTypes/{machine_type}",
        "labels": labels,
        "service_accounts": [{"email": account, "scopes": [SCOPE]}] if account else [],
    }


def _boot_disk(zone: str, machine_type: str, image: Image, size_gb: int, labels: Mapping[str, str]) -> Json:
    parameters = {
        "source_image": image.path,
        "disk_size_gb": max(size_gb, image.size_gb),
        "disk_type": f"zones/{zone}/diskTypes/{machine_types.boot_disk_type(machine_type)}",
        "labels": labels,
    }
    return {"boot": True, "auto_delete": True, "initialize_params": parameters}


def _interfaces(project: Project, order: Order, image: Image) -> list[Json]:
    main = main_interface(project, order.offer.region)
    if not order.is_clustered:
        return [main]
    others = cluster_interfaces(project, order.offer.region, order.offer.instance_type)
    return [main | {"nic_type": "GVNIC"} if image.has_gvnic else main, *others]


def _metadata(script: str) -> Json:
    # With OS Login, or with a project's key for the same user, the guest agent takes `authorized_keys` over.
    items = {"startup-script": script, "enable-oslogin": "FALSE", "block-project-ssh-keys": "TRUE"}
    return {"items": [{"key": key, "value": value} for key, value in items.items()]}


def _accelerators(offer: Offer, zone: str) -> list[Json]:
    if not (gpus := machine_types.attached_gpus(offer.instance_type, offer.hardware.gpus)):
        return []
    kind = f"zones/{zone}/acceleratorTypes/{machine_types.ATTACHED_GPUS[gpus[0].name]}"
    return [{"accelerator_type": kind, "accelerator_count": len(gpus)}]


def _scheduling(order: Order, *, is_collocated: bool) -> Json:
    offer = order.offer
    is_bound = order.reservation is not None and order.reservation.details["is_bound"]
    if offer.spot or is_bound:
        return {
            "provisioning_model": "SPOT" if offer.spot else "RESERVATION_BOUND",
            "instance_termination_action": "DELETE",  # A stopped machine's disk would still be billed.
            "on_host_maintenance": "TERMINATE",
            "automatic_restart": False,
        }
    if is_collocated:
        return {"on_host_maintenance": "TERMINATE", "automatic_restart": False}
    can_migrate = machine_types.can_migrate(offer.instance_type) and not offer.hardware.gpus
    return {"on_host_maintenance": "MIGRATE" if can_migrate else "TERMINATE"}
