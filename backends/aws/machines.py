"""An instance, from its launch to its end."""

from collections.abc import Mapping
from dataclasses import replace
from uuid import UUID

from backends.aws.addresses import attach_address, describe_addresses, release_address
from backends.aws.api import Api, where
from backends.aws.failures import Rejected, ignoring
from backends.aws.tags import is_owned, owned_by, tags_of
from backends.aws.tickets import needs_elastic_ip
from backends.protocol import Json, Loss, Machine, MachineState, Ticket

_STATES = {
    "pending": MachineState.STARTING,
    "running": MachineState.RUNNING,
    "stopping": MachineState.STOPPED,
    "stopped": MachineState.STOPPED,
    "shutting-down": MachineState.LEAVING,
    "terminated": MachineState.GONE,
}
_LOSSES = {
    "Server.SpotInstanceTermination": Loss.INTERRUPTED,
    "Server.SpotInstanceShutdown": Loss.INTERRUPTED,
    "Server.InsufficientInstanceCapacity": Loss.NO_CAPACITY,
    "Client.VolumeLimitExceeded": Loss.OVER_QUOTA,
}


def describe_instances(api: Api, region: str, conditions: Mapping[str, str]) -> list[Json]:
    found = api.items(
        region, "ec2:DescribeInstances", "Reservations", Filters=where(conditions), MaxResults=1000
    )
    return [instance for launched in found for instance in launched["Instances"]]


def state_of(instance: Json) -> MachineState:
    return _STATES[instance["State"]["Name"]]


def is_ending(instance: Json) -> bool:
    return state_of(instance) in (MachineState.LEAVING, MachineState.GONE)


def launch(api: Api, server_id: UUID, ticket: Ticket) -> Machine:
    try:
        answer = api.call(ticket.region, "ec2:RunInstances", holder=ticket.token, **ticket.request["run"])
    except Rejected as error:
        if error.code == "IdempotentInstanceTerminated" and (machine := find(api, server_id, ticket)):
            return machine
        if error.code.endswith((".NotFound", ".Unavailable")):  # What was looked up has been deleted since.
            api.memo.clear()
        raise
    return _to_machine(answer["Instances"][0], ticket)


def find(api: Api, server_id: UUID, ticket: Ticket) -> Machine | None:
    instance = _look_up(api, server_id, ticket)
    return _to_machine(instance, ticket) if instance else None


def complete(api: Api, server_id: UUID, ticket: Ticket, machine: Machine) -> Machine:
    if machine.hostname or not needs_elastic_ip(ticket) or not (instance := _look_up(api, server_id, ticket)):
        return machine
    machine = _to_machine(instance, ticket)
    if machine.hostname or machine.state is not MachineState.RUNNING:
        return machine
    for interface in instance["NetworkInterfaces"]:
        place = interface.get("Attachment", {})
        if place.get("DeviceIndex") == 0 and not place.get("NetworkCardIndex"):
            hostname = attach_address(api, server_id, ticket, interface["NetworkInterfaceId"])
            return replace(machine, hostname=hostname)
    return machine


def terminate(api: Api, server_id: UUID, ticket: Ticket) -> Machine | None:
    instance = _look_up(api, server_id, ticket)
    machine = _to_machine(instance, ticket) if instance else None
    if machine and instance and not is_ending(instance):
        end_instance(api, ticket.region, machine.id)
        return replace(machine, state=MachineState.LEAVING)
    if needs_elastic_ip(ticket) and (machine is None or machine.state is MachineState.GONE):
        for address in describe_addresses(api, ticket.region, owned_by(server_id, ticket.token)):
            release_address(api, ticket.region, address)
    return machine


def end_instance(api: Api, region: str, instance_id: str) -> None:
    with ignoring("InvalidInstanceID.NotFound"):
        api.call(region, "ec2:TerminateInstances", InstanceIds=[instance_id])


def _look_up(api: Api, server_id: UUID, ticket: Ticket) -> Json | None:
    """Not by tag: an instance that has ended may have lost its tags, and still say why it ended."""
    found = [
        instance
        for instance in describe_instances(api, ticket.region, {"client-token": ticket.token.hex})
        if is_owned(instance, server_id) or (is_ending(instance) and not tags_of(instance))
    ]
    return min(found, key=lambda it: list(MachineState).index(state_of(it)), default=None)


def _to_machine(instance: Json, ticket: Ticket) -> Machine:
    reason, state = instance.get("StateReason", {}), state_of(instance)
    hostname = instance.get("PublicIpAddress" if ticket.request["is_public"] else "PrivateIpAddress")
    return Machine(
        instance["InstanceId"],
        state,
        hostname=hostname or None,
        internal_address=instance.get("PrivateIpAddress") or None,
        loss=_LOSSES.get(reason.get("Code", "")),
        message=reason.get("Message", ""),
    )
