"""Recording why a launch is of no use."""

from datetime import datetime, timedelta

from backends.errors import BackendError, NoCapacity, NotAllowed, OverQuota
from backends.protocol import Loss
from dstackd.core.changes import Changes
from dstackd.core.text import storable
from fleets.decisions.tries import FailureKind, describe
from fleets.models import Instance, Launch

SHUNNED_FOR = timedelta(minutes=3)
MAX_FAILURE_LENGTH = 500

_KINDS = {
    NoCapacity: FailureKind.NO_CAPACITY,
    Loss.NO_CAPACITY: FailureKind.NO_CAPACITY,
    Loss.INTERRUPTED: FailureKind.NO_CAPACITY,
    OverQuota: FailureKind.OVER_QUOTA,
    Loss.OVER_QUOTA: FailureKind.OVER_QUOTA,
    NotAllowed: FailureKind.NOT_ALLOWED,
}


def kind_of(cause: BackendError | Loss | None) -> FailureKind:
    keys = [cause] if isinstance(cause, Loss) else type(cause).__mro__
    return next((kind for key, kind in _KINDS.items() if key in keys), FailureKind.OTHER)


def note_failure(
    changes: Changes, instance: Instance, launch: Launch, kind: FailureKind, why: str, *, now: datetime
) -> None:
    """The caller saves the launch."""
    launch.failure, launch.failure_kind = storable(why[:MAX_FAILURE_LENGTH]) or kind, kind
    # That a reservation is full says nothing of the zone.
    if kind in (FailureKind.NO_CAPACITY, FailureKind.OVER_QUOTA) and launch.offer.reservation is None:
        launch.shunned_until = now + SHUNNED_FOR
    changes.record(f"Launching {describe(launch.offer)} failed. {launch.failure}", instance)
