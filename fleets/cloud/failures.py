"""Recording why a launch is of no use."""

from datetime import datetime, timedelta

from django.db import transaction

from backends.actions import request_survey
from backends.calls import backend_of
from backends.errors import BackendError, NoBalance, NoCapacity, NotAllowed, OutOfTurn, OverQuota, Throttled
from backends.protocol import Loss
from dstackd.core.changes import Changes
from dstackd.core.text import storable
from fleets.decisions.tries import FailureKind, describe
from fleets.models import Instance, Launch

SHUNNED_FOR = timedelta(minutes=3)
MAX_FAILURE_LENGTH = 500
MAX_THROTTLED_CALLS = 12

_KINDS = {
    NoBalance: FailureKind.NOT_ALLOWED,  # No other offer of the account would do better.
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
    # That a reservation or one fabric is full says nothing of the zone.
    is_sold_out = kind is FailureKind.NO_CAPACITY and not launch.fabric
    if (is_sold_out or kind is FailureKind.OVER_QUOTA) and launch.offer.reservation is None:
        backend = backend_of(launch.account)
        launch.shunned_until = now + (backend.SURVEY_EVERY if backend.OFFERS_FOLLOW_USE else SHUNNED_FOR)
    if kind is FailureKind.NOT_ALLOWED:  # A survey takes the offers off the market, if it is that bad.
        transaction.on_commit(lambda: request_survey(launch.account), robust=True)
    changes.update(instance, throttled_calls=0)
    changes.record(f"Launching {describe(launch.offer, launch.fabric)} failed. {launch.failure}", instance)
