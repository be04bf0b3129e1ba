"""What becomes of an instance when its provider has told of its machine."""

from datetime import timedelta

from django.conf import settings

from backends.calls import calling
from backends.errors import BackendError, Throttled, Unsure
from backends.protocol import Loss, Machine, MachineState, Resource, ResourceKind
from dstackd.core.text import storable
from fleets.cloud.groups import find_members, share_group
from fleets.cloud.passes import AT_ONCE, CHECK_INTERVAL, Pass, Pause
from fleets.cloud.steps import give_up, has_moved, lose_machine, note_address, wake_followers
from fleets.decisions.groups import decide_group, decide_member
from fleets.decisions.terminations import Termination

UNREACHABLE_LIMIT = timedelta(minutes=20)  # For a machine that its provider says is running.


def follow(turn: Pass, machine: Machine | None) -> Pause:
    if machine is None:
        if turn.is_answering:  # The provider's list lags, or its link is about to fall silent.
            return None
        if turn.may_be_unlisted:
            return turn.poll_interval()
        return _lose(turn, None, "The provider no longer has the machine.")
    is_another = machine.id != turn.launch.machine_id and machine.state is not MachineState.GONE
    if is_another and not turn.backend.HAS_IDEMPOTENCY_KEY:
        return _remove_twin(turn, machine)
    if turn.launch.group_size and machine.state in (MachineState.STARTING, MachineState.RUNNING):
        return _follow_group(turn, machine, turn.launch.group_size)
    return _follow_state(turn, machine)


def _remove_twin(turn: Pass, twin: Machine) -> Pause:
    """A call that had been given up for lost has made a machine after all, which hides the one in use."""
    ticket = turn.launch.ticket
    with calling(turn.launch.account) as backend:
        backend.remove(Resource(ResourceKind.MACHINE, twin.id, ticket.region, ticket.zone, ticket.token))
    return turn.poll_interval()


def _follow_group(turn: Pass, group: Machine, size: int) -> Pause:
    members = find_members(turn.launch)
    if not turn.is_pending:
        return _follow_state(turn, decide_member(group, members, turn.instance.hold_rank))
    whole = decide_group(group, members, size)
    return share_group(turn, members) if whole.state is MachineState.RUNNING else _follow_state(turn, whole)


def _follow_state(turn: Pass, machine: Machine) -> Pause:
    if machine.state not in (MachineState.STARTING, MachineState.RUNNING):
        state = "" if machine.loss and machine.message else f"The machine is {machine.state}."
        return _lose(turn, machine.loss, f"{state} {machine.message}".strip())
    if turn.instance.unreachable and turn.launch.waited >= UNREACHABLE_LIMIT + settings.HOST_TIMEOUT:
        return turn.terminate(Termination.UNREACHABLE, f"{turn.instance.status_message} {machine.message}")
    if machine.state is MachineState.RUNNING:
        return _follow_running(turn, machine)
    # Later on, what its link says of it matters more.
    if turn.is_pending and storable(machine.message) not in ("", turn.instance.status_message):
        with turn.writing() as changes:
            if turn.is_pending:
                changes.update(turn.instance, status_message=storable(machine.message))
    return turn.poll_interval()


def _follow_running(turn: Pass, machine: Machine) -> Pause:
    was_pending = turn.is_pending
    if was_pending and machine.hostname is None:
        try:
            with calling(turn.launch.account) as backend:
                machine = backend.complete(turn.launch.ticket, machine)
        except (Throttled, Unsure):
            raise
        except BackendError as error:
            return turn.fail(error, str(error))
        if machine.hostname is None:
            return turn.poll_interval()
    if has_moved(turn.instance, turn.launch, machine):
        with turn.writing() as changes:
            note_address(changes, turn.instance, turn.launch, machine)
        if was_pending:
            wake_followers(turn.instance.fleet, now=turn.now)
    # While its agent answers, only the audit asks the provider.
    return None if turn.is_answering else CHECK_INTERVAL


def _lose(turn: Pass, loss: Loss | None, why: str) -> Pause:
    if not turn.is_pending:
        with turn.writing() as changes:
            lose_machine(changes, turn.instance, loss, why, now=turn.now)
    elif loss is Loss.BAD_IMAGE:
        give_up(turn.instance, Termination.BAD_IMAGE, why, now=turn.now)
    else:
        return turn.fail(loss, why)
    return AT_ONCE
