"""Renting, finding and destroying instances. Only its label ties an instance to a launch."""

from dataclasses import replace

from backends.boot import why_bad_image
from backends.errors import BackendError, Throttled
from backends.protocol import Json, Loss, Machine, MachineState, Ticket
from backends.vastai.api import VastApi
from backends.vastai.failures import printable
from backends.vastai.states import has_exited, machine_of
from backends.vastai.tickets import body_of, passwords_of


def launch(api: VastApi, ticket: Ticket) -> Machine:
    instance_id, is_starting = api.rent(
        ticket.request["offer"], body_of(ticket), holder=ticket.token, secrets=passwords_of(ticket)
    )
    if is_starting:
        return Machine(instance_id, MachineState.STARTING)
    # Its disk is billed. As a machine, it is stored and then terminated like any other.
    why = "Vast.ai made the instance but will not start it: its GPUs were taken, or the bid has lost."
    return Machine(instance_id, MachineState.STOPPED, loss=Loss.NO_CAPACITY, message=why)


def find(api: VastApi, ticket: Ticket) -> Machine | None:
    if not (rows := _rows_of(api, ticket)):
        return None
    machine = machine_of(rows[0])
    if machine.hostname or (machine.loss is None and has_exited(rows[0])):
        machine = _judged_by_log(api, machine)
    return replace(machine, message=printable(machine.message, passwords_of(ticket)))


def terminate(api: VastApi, ticket: Ticket) -> Machine | None:
    if not (rows := _rows_of(api, ticket)):
        return None
    for row in rows:
        api.destroy(str(row["id"]))
    return Machine(str(rows[0]["id"]), MachineState.LEAVING if _rows_of(api, ticket) else MachineState.GONE)


def _rows_of(api: VastApi, ticket: Ticket) -> list[Json]:
    label = ticket.request["body"]["label"]
    # Checked again, since a filter that the API ignored would have every instance destroyed.
    return [row for row in api.instances(label, holder=ticket.token) if row.get("label") == label]


def _judged_by_log(api: VastApi, machine: Machine) -> Machine:
    """Vast.ai gives no exit status, and restarts a container that exits, which then shows as running."""
    try:
        log = api.log_tail(machine.id)
    except BackendError as error:
        if isinstance(error, Throttled) and machine.state is MachineState.STOPPED:
            raise  # Its verdict would be final.
        return machine
    if cause := why_bad_image(log):
        return Machine(machine.id, MachineState.STOPPED, loss=Loss.BAD_IMAGE, message=cause)
    if log and machine.state is MachineState.STOPPED:
        return replace(machine, message=f"{machine.message} Its last line: {log.splitlines()[-1]}")
    return machine
