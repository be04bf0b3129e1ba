"""All that carries this server's id and is billed. Addresses go with their machines."""

from typing import Any

from backends.errors import Fatal
from backends.nebius import machines
from backends.nebius.tenant import Tenant
from backends.offers import HOURS_PER_MONTH
from backends.protocol import Inventory, Resource, ResourceKind
from backends.side_by_side import gather
from backends.tags import token_among

DISK_PRICE = 0.071 / HOURS_PER_MONTH  # An estimate, in dollars for a GiB and hour.


def take_inventory(tenant: Tenant) -> Inventory:
    return Inventory(*gather(tenant.projects(), lambda region: _in_region(tenant, region)))


def remove(tenant: Tenant, resource: Resource) -> None:
    if resource.kind is not ResourceKind.MACHINE:
        raise Fatal(f"The {resource.kind} {resource.id} is not removed: only machines are.")
    instance = tenant.api.get("Instance", id=resource.id)
    if instance is not None and tenant.owns(instance):
        machines.delete(tenant, instance)


def _in_region(tenant: Tenant, region: str) -> list[Resource]:
    parts = tenant.in_each_project(region, lambda project_id: _in_project(tenant, project_id, region))
    return [resource for part in parts for resource in part]


def _in_project(tenant: Tenant, project_id: str, region: str) -> list[Resource]:
    disks = [it for it in tenant.api.every("Disk", parent_id=project_id) if tenant.owns(it)]
    instances = tenant.api.every("Instance", parent_id=project_id)
    holders = {it.metadata.id for it in instances}
    # Each is read again, since it may have gone with its machine between the two lists.
    loose = [tenant.api.get("Disk", id=it.metadata.id) for it in disks if it.status.managed_by not in holders]
    return [
        *(_machine(it, region) for it in instances if tenant.owns(it) and it.status.state.name != "DELETING"),
        *(_disk(it, region) for it in loose if it and it.status.state.name not in ("CREATING", "DELETING")),
    ]


def _machine(instance: Any, region: str) -> Resource:
    resources, status = instance.spec.resources, instance.status
    return Resource(
        ResourceKind.MACHINE,
        instance.metadata.id,
        region,
        None,
        token_among(instance.metadata.labels),
        instance_type=f"{resources.platform} {resources.preset}",
        spot=machines.is_preemptible(instance),
        is_stopped=status.state.name in machines.DOWN and not status.reconciling,
    )


def _disk(disk: Any, region: str) -> Resource:
    price = disk.status.size_bytes / 2**30 * DISK_PRICE
    return Resource(
        ResourceKind.VOLUME, disk.metadata.id, region, None, token_among(disk.metadata.labels), price=price
    )
