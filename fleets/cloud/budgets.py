"""Holds back the instances that a fleet would launch by itself, while its project cannot pay for them."""

from datetime import datetime
from uuid import UUID

from backends.offers import Offer
from dstackd.core.changes import Changes
from dstackd.core.models import Allowance
from dstackd.core.nudges import Task
from fleets.models import Fleet


def may_grow(
    changes: Changes, fleet: Fleet, size: int, missing: int, offer: Offer | None, *, now: datetime
) -> bool:
    """Whether to launch the `missing` instances that bring it to `size`. If not, it remembers the size."""
    why = _why_too_dear(fleet, missing, offer, now) if missing else None
    if size >= (fleet.withheld_size or 0):  # A top-up says nothing of a larger target that is withheld.
        if why and fleet.withheld_size is None:
            changes.record(why, fleet)
        changes.update(fleet, withheld_size=size if why else None, status_message=why or "")
    return why is None


def wake_withheld_fleets(changes: Changes, project_id: UUID) -> None:
    withheld = Fleet.objects.existing().filter(project=project_id, withheld_size__isnull=False)
    for fleet_id in withheld.values_list("id", flat=True):
        changes.nudge(Task.PROCESS_FLEET, fleet_id)


def _why_too_dear(fleet: Fleet, count: int, offer: Offer | None, now: datetime) -> str | None:
    allowance = Allowance.objects.filter(project=fleet.project_id, user=None).first()
    if allowance is None or (left := allowance.money_left(now)) is None:
        return None
    # Without an offer the price is unknown, and one may turn up before the launch.
    if offer.price * count <= left if offer else left > 0:
        return None
    cost = f", and an hour would cost ${offer.price * count:,.2f}" if offer else ""
    return (
        f"Not launching {count} instance{'s' * (count > 1)}: the monthly budget of {allowance} has "
        f"${left:,.2f} of ${allowance.monthly_budget:,.2f} left{cost}."
    )
