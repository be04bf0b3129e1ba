"""Giving a launch's machine back. The launch closes only once the provider has nothing of it."""

from django.db import transaction

from backends.actions import request_survey
from backends.calls import calling
from backends.errors import BackendError, Throttled, Unsure
from backends.protocol import Machine, MachineState
from fleets.cloud.groups import is_used_by_others
from fleets.cloud.passes import AT_ONCE, CHECK_INTERVAL, Pass, Pause
from fleets.decisions.tries import FailureKind


def give_back(turn: Pass) -> Pause:
    launch = turn.launch
    if launch.group_size and is_used_by_others(launch):
        return CHECK_INTERVAL
    if launch.machine_id or launch.unsettled_calls:
        may_turn_up = turn.may_be_unlisted
        machine = _terminate(turn)
        if machine and machine.state is MachineState.LEAVING and may_turn_up:
            with turn.writing_if_unchanged():  # It has turned up. Once it is missing, it has gone.
                turn.launch.called_at = None
        if machine.state is not MachineState.GONE if machine else may_turn_up:
            return turn.poll_interval()
    elif launch.called_at and (machine := _tidy_up(turn)) and machine.state is not MachineState.GONE:
        with turn.writing_if_unchanged():
            turn.launch.machine_id = machine.id
        return turn.poll_interval()
    with turn.writing_if_unchanged():
        turn.launch.close(turn.now)
        if turn.backend.OFFERS_FOLLOW_USE:
            transaction.on_commit(lambda: request_survey(launch.account), robust=True)
    return AT_ONCE


def _terminate(turn: Pass) -> Machine | None:
    with calling(turn.launch.account) as backend:
        return backend.terminate(turn.launch.ticket)


def _tidy_up(turn: Pass) -> Machine | None:
    """A call that was refused may have left something, such as a registry's login.

    Whatever refused that call may refuse this one for ever, and must not keep the instance from other offers.
    """
    try:
        return _terminate(turn)
    except BackendError as error:
        if isinstance(error, Throttled | Unsure) and turn.launch.failure_kind != FailureKind.THROTTLED:
            raise
        return None
