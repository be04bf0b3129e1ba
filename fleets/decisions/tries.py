"""Falling through offers: what an instance tries next."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple
from uuid import UUID

from backends.market import Match, Matches, Slot
from backends.offers import Offer

MAX_FAILURES_SHOWN = 3
SUSPECT_AFTER = 3  # Failures without a known cause. They may well be the account's, and not the offers'.


class FailureKind(StrEnum):
    NO_CAPACITY = "no_capacity"  # Others skip the zone too.
    OVER_QUOTA = "over_quota"  # The account skips the whole region.
    NOT_ALLOWED = "not_allowed"  # This instance skips the account.
    THROTTLED = "throttled"  # It tries other accounts and regions first, and then the same again.
    OTHER = "other"


@dataclass(frozen=True)
class Failed:
    account_id: UUID
    offer: Offer
    fabric: str
    kind: FailureKind
    why: str


class Try(NamedTuple):
    match: Match
    offer: Offer  # With its zone.
    fabric: str | None  # Of its placement group. None: it joins none.


FabricsOf = Callable[[Match, Offer], Sequence[str | None]]


def decide_next_try(
    matches: Matches, failed: Sequence[Failed], fabrics_of: FabricsOf, *, limit: int
) -> Try | None:
    """The cheapest that is left, of `limit` offers in all. Each may have several zones and fabrics.

    Being throttled says nothing against an offer, so it is no reason to pay for a dearer one beside it.
    """
    throttled = [each for each in failed if each.kind is FailureKind.THROTTLED]
    refused = [each for each in failed if each.kind is not FailureKind.THROTTLED]
    throttled_ids = {each.account_id for each in throttled}
    shut_out = {each.account_id for each in refused if each.kind is FailureKind.NOT_ALLOWED}
    shut_out |= throttled_ids if len(throttled) >= limit else set()
    unexplained = Counter(each.account_id for each in refused if each.kind is FailureKind.OTHER)
    suspect = throttled_ids | {
        account_id for account_id, count in unexplained.items() if count >= SUSPECT_AFTER
    }
    busy_regions = {(each.account_id, each.offer.region) for each in throttled}

    def first_left(is_skipped: Callable[[Match], bool]) -> Try | None:
        open_ones = (it for it in matches.available() if it.account_id not in shut_out and not is_skipped(it))
        return _first_left(open_ones, refused, fabrics_of, limit)

    best = first_left(lambda it: it.account_id in suspect)
    if best is None and busy_regions:
        best = first_left(lambda it: (it.account_id, it.offer.region) in busy_regions)
    return best or (first_left(lambda _: False) if suspect else None)


def _first_left(
    matches: Iterable[Match], failed: Sequence[Failed], fabrics_of: FabricsOf, limit: int
) -> Try | None:
    tried = {(Slot.of(each.offer, each.offer.availability_zone), each.fabric) for each in failed}
    offers = {Slot.of(each.offer, None) for each in failed}
    for match in matches:
        listed = match.offer
        if len(offers) >= limit and Slot.of(listed, None) not in offers:
            continue
        for zone in match.zones:
            offer = replace(listed, availability_zone=zone)
            for fabric in fabrics_of(match, offer):
                if (Slot.of(offer, zone), fabric or "") not in tried:
                    return Try(match, offer, fabric)
    return None


def explain_no_try(matches: Matches, failed: Sequence[Failed], fabric: str) -> str:
    """`fabric` is the one that the instance has to be on, if any."""
    if failed:
        return explain_failures(failed)
    if fabric and next(matches.available(), None):
        return f"No offer that fits can join {fabric}, which the cluster's other instances are on."
    return f"No offer fits: {matches.why_none}."


def explain_failures(failed: Sequence[Failed]) -> str:
    """The first of each kind of failure at each backend, which is at its cheapest offer."""
    first: dict[tuple[UUID, FailureKind], Failed] = {}
    for each in failed:
        first.setdefault((each.account_id, each.kind), each)
    shown = [f"{describe(each.offer, each.fabric)}: {each.why}" for each in first.values()][
        :MAX_FAILURES_SHOWN
    ]
    tries = f"all {len(failed)} tries" if len(failed) > 1 else "the only try"
    return f"The cloud refused {tries}. {' '.join(shown)}"


def describe(offer: Offer, fabric: str = "") -> str:
    place = offer.availability_zone or offer.region
    where = (f" in {place}" if place else "") + (f" on {fabric}" if fabric else "")
    return f"{offer.backend} {'spot ' if offer.spot else ''}{offer.instance_type}{where}"
