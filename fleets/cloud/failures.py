"""Recording why a launch is of no use."""

from datetime import datetime, timedelta

from django.db import transaction

from backends.actions import request_survey
from backends.errors import BackendError, NoCapacity, NotAllowed, OutOfTurn, OverQuota, Throttled
from backends.protocol import Loss
from dstackd.core.changes import Changes
from dstackd.core.text import storable
from fleets.decisions.tries import FailureKind, describe
from fleets.models import Instance, Launch

SHUNNED_FOR = timedelta(minutes=3)
MAX_FAILURE_LENGTH = 500
MAX_THROTTLED_CALLS = 12

_KINDS = {
    NoCapacity: FailureKind.NO_CAPACITY,
    Loss.NO_CAPACITY: FailureKind.NO_CAPACITY,
    Loss.INTERRUPTED: FailureKind.NO_CAPACITY,
    OverQuota: FailureKind.OVER_QUOTA,
    Loss.OVER_QUOTA: FailureKind.OVER_QUOTA,
    NotAllowed: FailureKind.NOT_ALLOWED,
    Throttled: FailureKind.THROTTLED,
}


def kind_of(cause: BackendError | Loss | None) -> FailureKind:
    keys = [cause] if isinstance(cause, Loss) else type(cause).__mro__
    return next((kind for key, kind in _KINDS.items() if key in keys), FailureKind.OTHER)


def is_worth_repeating(changes: Changes, instance: Instance, refusal: BackendError) -> bool:
    """A call that is throttled is, until the provider has done so too often. `instance` must be locked."""
    if isinstance(refusal, Throttled) and not isinstance(refusal, OutOfTurn):
        changes.update(instance, throttled_calls=instance.throttled_calls + 1)
    return isinstance(refusal, Throttled) and instance.throttled_calls < MAX_THROTTLED_CALLS


def note_failure(
    changes: Changes, instance: Instance, launch: Launch, kind: FailureKind, why: str, *, now: datetime
) -> None:
    """The caller saves the launch."""
    launch.failure, launch.failure_kind = storable(why[:MAX_FAILURE_LENGTH]) or kind, kind
    # That a reservation is full says nothing of the zone.
    if kind in (FailureKind.NO_CAPACITY, FailureKind.OVER_QUOTA) and launch.offer.reservation is None:
        launch.shunned_until = now + SHUNNED_FOR
    if kind is FailureKind.NOT_ALLOWED:  # If it is the credentials, a survey takes the offers off the market.
        transaction.on_commit(lambda: request_survey(launch.account), robust=True)
    changes.update(instance, throttled_calls=0)
    changes.record(f"Launching {describe(launch.offer)} failed. {launch.failure}", instance)
