"""From an open launch to the id of its machine, or to the certainty that it has none."""

from contextlib import suppress

from backends.calls import calling
from backends.errors import BackendError, Throttled, Unsure
from backends.protocol import CALL_TIMEOUT, Machine
from dstackd.core.changes import Conflict
from fleets.cloud.failures import is_worth_repeating, kind_of, note_failure
from fleets.cloud.following import follow
from fleets.cloud.passes import AT_ONCE, Pass, Pause

MAX_UNSETTLED_CALLS = 3


def get_machine(turn: Pass) -> Pause:
    """An idempotency key covers one zone, so the same call is repeated until its outcome is known.

    Without a key, a repeat would make a second machine. It waits until the first could no longer turn up.
    """
    is_spent = turn.launch.unsettled_calls >= MAX_UNSETTLED_CALLS
    if is_spent or (turn.launch.unsettled_calls and not turn.backend.HAS_IDEMPOTENCY_KEY):
        may_turn_up = turn.may_be_unlisted
        if machine := turn.find():
            return _adopt(turn, machine)
        if is_spent:
            return turn.fail(None, "The provider gave no clear answer.")
        if may_turn_up:
            return turn.poll_interval()
    return _call(turn)


def _call(turn: Pass) -> Pause:
    with turn.writing_if_unchanged():
        if not turn.is_pending or turn.launch.failure:
            return AT_ONCE
        turn.launch.unsettled_calls += 1
        turn.launch.called_at = called_at = turn.now
    try:
        with calling(turn.launch.account) as backend:
            machine = backend.launch(turn.launch.ticket)
    except Unsure:
        # A launch may take several requests. The wait for its machine counts from the last.
        if (last_sent_at := turn.now - CALL_TIMEOUT) > called_at:
            with turn.writing_if_unchanged():
                turn.launch.called_at = last_sent_at
        raise
    except BackendError as refusal:
        return _take_refusal(turn, refusal)
    return _adopt(turn, machine)


def _take_refusal(turn: Pass, refusal: BackendError) -> Pause:
    machine, doubt = None, None
    try:
        if not isinstance(refusal, Throttled):  # Clouds have been known to refuse, and make it anyway.
            machine = turn.find()
    except BackendError as error:
        doubt = error
    if machine is not None:
        return _adopt(turn, machine)
    with turn.writing_if_unchanged() as changes:
        launch = turn.launch
        # Without a key, each earlier call had been outlasted before this one was sent.
        launch.unsettled_calls = launch.unsettled_calls - 1 if turn.backend.HAS_IDEMPOTENCY_KEY else 0
        # A refusal that cannot be checked says nothing of an earlier call.
        if not (doubt and launch.unsettled_calls) and not is_worth_repeating(changes, turn.instance, refusal):
            if isinstance(doubt, Throttled | Unsure):  # It closes after one look that gets an answer.
                launch.unsettled_calls, launch.called_at = 1, None
            note_failure(changes, turn.instance, launch, kind_of(refusal), str(refusal), now=turn.now)
            return AT_ONCE
    raise refusal


def _adopt(turn: Pass, machine: Machine) -> Pause:
    try:
        with turn.writing():
            turn.launch.machine_id, turn.launch.unsettled_calls = turn.launch.machine_id or machine.id, 0
            turn.launch.called_at = turn.now  # Reads lag from here, however long the call has taken.
    except Conflict:
        # This worker was frozen, and another has closed the launch. The audit is the backstop.
        with suppress(BackendError), calling(turn.launch.account) as backend:
            backend.terminate(turn.launch.ticket)
        raise
    return follow(turn, machine) if turn.is_pending else AT_ONCE
