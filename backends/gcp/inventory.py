"""All in the project that carries this server's id. Addresses are ephemeral, and go with their machines."""

from typing import Any

from backends.errors import Fatal
from backends.gcp import machines
from backends.gcp.names import name_in, region_of
from backends.gcp.project import Project
from backends.gcp.volumes import hourly_price
from backends.protocol import SERVER_TAG, Inventory, Resource, ResourceKind
from backends.tags import token_among

_LEAVING = ("STOPPING", "DEPROVISIONING")  # One that only stops shows up again as stopped.
_STOPPED = ("STOPPED", "SUSPENDED", "TERMINATED")


def take_inventory(project: Project) -> Inventory:
    """Of all regions, as one that `regions` no longer names may still hold something."""
    ours = f'labels.{SERVER_TAG} = "{project.mark}"'
    instances = project.api.everywhere("Instances", filter=ours)
    disks = project.api.everywhere("Disks", filter=ours)
    resources = [_machine(it) for it in instances.items if project.owns(it) and it.status not in _LEAVING]
    resources += [_volume(it) for it in disks.items if project.owns(it) and _stands_alone(it)]
    return Inventory(resources, disks.unseen | instances.unseen)


def remove(project: Project, resource: Resource) -> None:
    if resource.kind is not ResourceKind.MACHINE:
        raise Fatal(f"The {resource.kind} {resource.id} is not removed: only machines are.")
    instance = project.api.get("Instances", zone=resource.zone, instance=resource.id)
    if instance is not None and project.owns(instance):
        machines.delete(project, instance)


def _stands_alone(disk: Any) -> bool:
    """A boot disk counts only once its machine has left it behind."""
    if disk.source_image:
        return bool(disk.status == "READY" and not disk.users)
    return bool(disk.status != "DELETING" and disk.zone)


def _machine(instance: Any) -> Resource:
    zone = name_in(instance.zone)
    return Resource(
        ResourceKind.MACHINE,
        instance.name,
        region_of(zone),
        zone,
        token_among(instance.labels),
        instance_type=name_in(instance.machine_type),
        spot=instance.scheduling.provisioning_model == "SPOT",
        is_stopped=instance.status in _STOPPED,
    )


def _volume(disk: Any) -> Resource:
    zone = name_in(disk.zone)
    return Resource(
        ResourceKind.VOLUME,
        disk.name,
        region_of(zone),
        zone,
        token_among(disk.labels),
        price=hourly_price(disk),
    )
