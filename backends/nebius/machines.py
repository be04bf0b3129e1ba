"""A machine's life, read from its instance and from the operations on it."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from backends.errors import BackendError, Busy, Exists, Fatal, Missing, NotAllowed
from backends.nebius.failures import failure_of, raise_if_failed
from backends.nebius.names import boot_disk_name
from backends.nebius.tenant import Tenant
from backends.protocol import Json, Loss, Machine, MachineState, Ticket

DOWN = ("STOPPING", "STOPPED", "ERROR")
RECENT_OPERATIONS = 100


def launch(tenant: Tenant, ticket: Ticket) -> Machine:
    try:
        operation = tenant.api.call("Instance", "Create", key=ticket.token, **ticket.request)
    except Exists:  # Nebius has forgotten the key. The name is unique too.
        if (machine := find(tenant, ticket)) is None:
            raise
        return machine
    if (failure := failure_of(operation)) is None:
        return Machine(operation.resource_id, MachineState.STARTING)
    return _failed(operation.resource_id, MachineState.STOPPED, failure)


def find(tenant: Tenant, ticket: Ticket) -> Machine | None:
    if (instance := _instance_of(tenant, ticket)) is None:
        return _trace_of(tenant, ticket)
    if instance.status.state.name not in DOWN:
        return _as_shown(instance)
    if (creation := next(iter(_history(tenant, instance)), None)) is not None:
        if creation.status is None:
            return Machine(instance.metadata.id, MachineState.STARTING)
        if failure := failure_of(creation):
            return _failed(instance.metadata.id, MachineState.STOPPED, failure)
    # A new instance is `STOPPED` too, and this one may have started since it was read.
    return (instance := _instance_of(tenant, ticket)) and _as_shown(instance)


def terminate(tenant: Tenant, ticket: Ticket) -> Machine | None:
    if (instance := _instance_of(tenant, ticket)) is None:
        trace = _trace_of(tenant, ticket)
        is_being_made = trace is not None and trace.state is MachineState.STARTING
        return trace if is_being_made else _delete_boot_disk(tenant, ticket) or trace
    machine = _as_shown(instance)
    with suppress(Busy):  # It is still being made. The caller comes back.
        delete(tenant, instance)
        return replace(machine, state=MachineState.LEAVING)
    return machine


def delete(tenant: Tenant, instance: Any) -> None:
    """Nobody waits for a deletion, so the next one tells why the last has failed."""
    if instance.status.state.name == "DELETING":
        return
    later: list[Any] = []
    with suppress(BackendError):
        later = _history(tenant, instance)[1:]
    with suppress(Missing):
        deletion = tenant.api.call("Instance", "Delete", id=instance.metadata.id)
        raise_if_failed(later[-1] if later and deletion.status is None else deletion)


def _instance_of(tenant: Tenant, ticket: Ticket) -> Any | None:
    metadata = ticket.request["metadata"]
    instance = tenant.api.named("Instance", metadata["parent_id"], metadata["name"])
    if instance is None and (disk := _boot_disk_of(tenant, ticket)) is not None:
        instance = _holder_of(tenant, disk)  # Somebody may have renamed it.
    return instance if instance is not None and tenant.owns(instance) else None


def _boot_disk_of(tenant: Tenant, ticket: Ticket) -> Any | None:
    metadata = ticket.request["metadata"]
    disk = tenant.api.named("Disk", metadata["parent_id"], boot_disk_name(metadata["name"]))
    return disk if disk is not None and tenant.owns(disk) else None


def _holder_of(tenant: Tenant, disk: Any) -> Any | None:
    return tenant.api.get("Instance", id=disk.status.managed_by) if disk.status.managed_by else None


def _history(tenant: Tenant, instance: Any) -> list[Any]:
    """Its operations, the oldest first, as far as Nebius tells."""
    with suppress(Fatal, NotAllowed):
        found = tenant.api.every("InstanceOperation", field="operations", resource_id=instance.metadata.id)
        return sorted(found, key=lambda it: it.created_at)
    return []


def _trace_of(tenant: Tenant, ticket: Ticket) -> Machine | None:
    """One that is gone, or cannot be read yet, has only its operations."""
    metadata = ticket.request["metadata"]
    operations = _recent_operations(tenant, metadata["parent_id"])
    creation = next((it for it in operations if metadata["name"].encode() in it.request.value), None)
    if creation is None:
        return None
    if creation.status is None:
        return Machine(creation.resource_id, MachineState.STARTING)
    if failure := failure_of(creation):
        return _failed(creation.resource_id, MachineState.GONE, failure)
    for operation in (it for it in operations if it.status is not None):
        is_deletion = operation.request.type_url.endswith(".DeleteInstanceRequest")
        if is_deletion and operation.resource_id == creation.resource_id and not failure_of(operation):
            return Machine(creation.resource_id, MachineState.GONE, message="It has been deleted.")
    return None


def _recent_operations(tenant: Tenant, project_id: str) -> list[Any]:
    """None at all if Nebius will not tell. That must not keep a launch open for ever."""
    with suppress(Fatal, NotAllowed):
        request: Json = {"parent_id": project_id, "page_size": RECENT_OPERATIONS}
        return list(tenant.api.call("Instance", "ListOperationsByParent", **request).operations)
    return []


def _delete_boot_disk(tenant: Tenant, ticket: Ticket) -> Machine | None:
    """Nebius deletes it with the instance, but a creation that has failed halfway may leave it."""
    if (disk := _boot_disk_of(tenant, ticket)) is None:
        return None
    if (holder := _holder_of(tenant, disk)) is not None and not tenant.owns(holder):
        return None
    if disk.status.state.name != "DELETING":
        with suppress(Missing, Busy):
            raise_if_failed(tenant.api.call("Disk", "Delete", id=disk.metadata.id))
    name = ticket.request["metadata"]["name"]
    return Machine(name, MachineState.LEAVING, message="Its boot disk is being deleted.")


def _failed(machine_id: str, state: MachineState, failure: BackendError) -> Machine:
    return Machine(machine_id, state, loss=Loss.of(failure), message=str(failure))


def _as_shown(instance: Any) -> Machine:
    machine_id, status = instance.metadata.id, instance.status
    state = status.state.name
    if state == "RUNNING":
        return Machine(machine_id, MachineState.RUNNING, *_addresses(instance))
    if state == "DELETING":
        return Machine(machine_id, MachineState.LEAVING)
    if state not in DOWN or (state == "STOPPED" and status.reconciling):
        return Machine(machine_id, MachineState.STARTING)
    if is_preemptible(instance) and state != "ERROR":
        message = "Nebius has stopped the preemptible machine."
        return Machine(machine_id, MachineState.STOPPED, loss=Loss.INTERRUPTED, message=message)
    return Machine(machine_id, MachineState.STOPPED, message=f"Nebius shows it as {state}.")


def is_preemptible(instance: Any) -> bool:
    return bool(instance.spec.HasField("preemptible"))


def _addresses(instance: Any) -> tuple[str | None, str | None]:
    """The public one and the private one, without their masks."""
    for interface in instance.status.network_interfaces:
        public, private = interface.public_ip_address.address, interface.ip_address.address
        return public.partition("/")[0] or None, private.partition("/")[0] or None
    return None, None
