"""Falling through offers: what an instance tries next."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from uuid import UUID

from backends.market import Match, Slot
from backends.offers import Offer

MAX_FAILURES_SHOWN = 3


class FailureKind(StrEnum):
    NO_CAPACITY = "no_capacity"  # Others skip the zone too.
    OVER_QUOTA = "over_quota"  # The account skips the whole region.
    NOT_ALLOWED = "not_allowed"  # This instance skips the account.
    OTHER = "other"


@dataclass(frozen=True)
class Failed:
    account_id: UUID
    offer: Offer
    kind: FailureKind
    why: str


def decide_next_try(
    matches: Iterable[Match], failed: Sequence[Failed], *, limit: int
) -> tuple[Match, Offer] | None:
    """The cheapest offer and zone that is left, of `limit` offers in all. Each may have several zones."""
    shut_out = {each.account_id for each in failed if each.kind is FailureKind.NOT_ALLOWED}
    slots = {Slot.of(each.offer, each.offer.availability_zone) for each in failed}
    offers = {Slot.of(each.offer, None) for each in failed}
    for match in matches:
        listed = match.listing.offer
        if match.account_id in shut_out or (len(offers) >= limit and Slot.of(listed, None) not in offers):
            continue
        for zone in match.zones:
            if Slot.of(listed, zone) not in slots:
                return match, replace(match.offer, availability_zone=zone)
    return None


def explain_failures(failed: Sequence[Failed]) -> str:
    """The first of each kind of failure at each backend, which is at its cheapest offer."""
    first: dict[tuple[UUID, FailureKind], Failed] = {}
    for each in failed:
        first.setdefault((each.account_id, each.kind), each)
    shown = [f"{describe(each.offer)}: {each.why}" for each in first.values()][:MAX_FAILURES_SHOWN]
    tries = f"all {len(failed)} tries" if len(failed) > 1 else "the only try"
    return f"The cloud refused {tries}. {' '.join(shown)}"


def describe(offer: Offer) -> str:
    place = offer.availability_zone or offer.region
    return f"{offer.backend} {'spot ' if offer.spot else ''}{offer.instance_type} in {place}"
