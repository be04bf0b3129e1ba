from datetime import datetime
from uuid import UUID

from backends.market import Market, Slot
from backends.stock import load_stalls
from fleets.decisions.tries import FailureKind
from fleets.models import Instance, Launch


def load_market(project_id: UUID, *, now: datetime) -> Market:
    """The project's offers, less those that anybody has just been refused. It calls no provider."""
    if not (stalls := load_stalls(project_id)):
        return Market()
    shortages: set[tuple[UUID | None, Slot]] = set()
    refused = Launch.objects.filter(shunned_until__gt=now)
    for account_id, kind, offer_data in refused.values_list("account_id", "failure_kind", "offer_data"):
        offer = Instance.read_offer(offer_data)
        if kind == FailureKind.OVER_QUOTA:
            shortages.add((account_id, Slot.of(offer, None)))
        else:
            shortages.add((None, Slot.of(offer, offer.availability_zone)))
    return Market(stalls, shortages)
