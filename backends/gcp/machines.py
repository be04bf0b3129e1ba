"""A machine's life, read from its instance and from the operations on it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from backends.errors import Busy, Exists, Missing
from backends.gcp import operations
from backends.gcp.failures import failure_of
from backends.gcp.names import name_in
from backends.gcp.project import Project
from backends.protocol import Loss, Machine, MachineState, Ticket

_STARTING = ("PENDING", "PROVISIONING", "STAGING", "REPAIRING")
_PREEMPTED = "compute.instances.preempted"


def launch(project: Project, ticket: Ticket) -> Machine:
    """GCP answers a repeated `request_id` with the first operation, also once the machine has gone."""
    name = ticket.request["name"]
    try:
        operation = project.api.change(
            "Instances",
            "insert",
            holder=ticket.token,
            zone=ticket.zone,
            request_id=str(ticket.token),
            instance_resource=ticket.request,
        )
    except Exists:  # GCP has forgotten the operation.
        if (machine := find(project, ticket)) is None:
            raise
        return machine
    starting = Machine(name, MachineState.STARTING)
    return (find(project, ticket) or starting) if failure_of(operation) else starting


def find(project: Project, ticket: Ticket) -> Machine | None:
    return _look(project, ticket)[0]


def terminate(project: Project, ticket: Ticket) -> Machine | None:
    machine, instance = _look(project, ticket)
    if machine is None or instance is None or machine.state is MachineState.LEAVING:
        return machine
    with suppress(Busy):  # It is still being made. The caller comes back.
        delete(project, instance)
        return replace(machine, state=MachineState.LEAVING)
    return machine


def delete(project: Project, instance: Any) -> None:
    api, zone, name = project.api, name_in(instance.zone), instance.name
    earlier = operations.latest(operations.history(api, zone, f"instances/{name}"), "delete")
    with suppress(Missing):
        operations.insist(earlier, lambda: api.change("Instances", "delete", zone=zone, instance=name))


def _look(project: Project, ticket: Ticket) -> tuple[Machine | None, Any | None]:
    api, zone, name = project.api, str(ticket.zone), ticket.request["name"]
    insert = None
    if (instance := api.get("Instances", zone=zone, instance=name)) is None:
        insert = operations.by_request(api, zone, ticket.token)
        if insert is not None:
            if not operations.is_done(insert):
                return Machine(name, MachineState.STARTING), None
            instance = api.get("Instances", zone=zone, instance=name)  # It may have finished just now.
    if instance is not None:
        if not project.owns(instance):
            return None, None
        if instance.status in _STARTING:
            return Machine(name, MachineState.STARTING, message=instance.status), instance
        if instance.status == "RUNNING":
            return _running(instance), instance
    past = [insert] if insert and failure_of(insert) else operations.history(api, zone, f"instances/{name}")
    if instance is None and insert is None and not past:
        return None, None
    return _not_running(name, instance, past), instance


def _running(instance: Any) -> Machine:
    interface = instance.network_interfaces[0]
    internal = interface.network_i_p or None
    hostname = (interface.access_configs[0].nat_i_p or None) if interface.access_configs else internal
    return Machine(instance.name, MachineState.RUNNING, hostname, internal)


def _not_running(name: str, instance: Any | None, past: Sequence[Any]) -> Machine:
    under_way = {it.operation_type for it in past if not operations.is_done(it)}
    if "delete" in under_way:  # Its boot disk may outlast it.
        state = MachineState.LEAVING
    elif "insert" in under_way:  # A launch that fails stops its instance before it says why.
        return Machine(name, MachineState.STARTING)
    else:
        state = MachineState.GONE if instance is None else MachineState.STOPPED
    if (insert := operations.latest(past, "insert")) is not None and (failure := failure_of(insert)):
        return Machine(name, state, loss=Loss.of(failure), message=str(failure))
    if operations.latest(past, _PREEMPTED) is not None:
        return Machine(name, state, loss=Loss.INTERRUPTED, message="GCP has preempted the machine.")
    return Machine(name, state, message="It has been deleted." if instance is None else instance.status)
