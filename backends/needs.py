"""What a run wants, in the form in which a marketplace is asked for it, and what the answer replaces."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from uuid import UUID

from backends.market import Market, Shelf, Stall, Wish
from backends.matching import OfferFilter, hardware_mismatch
from backends.offers import Hardware, Listing
from backends.resources import ResourcesSpec
from dstackd.core.specs.base import Spec


class Need(Spec):
    """The part of a `Wish` that can be stored. All of it must hold."""

    filters: list[OfferFilter]
    resources: list[ResourcesSpec]

    @classmethod
    def of(cls, wish: Wish) -> "Need":
        filters = (it.model_copy(update={"backends": None}) for it in wish.filters)
        return cls(filters=[it for it in filters if it != OfferFilter()], resources=list(wish.resources))

    @cached_property
    def text(self) -> str:
        return self.model_dump_json()

    def rank(self, listings: Sequence[Listing]) -> list[str]:
        """The instance types that meet it, the best first."""

        def why_not(hardware: Hardware) -> str | None:
            return next(filter(None, (hardware_mismatch(it, hardware) for it in self.resources)), None)

        if not listings:
            return []
        disks = [it.disk.size for it in self.resources if it.disk]
        market = Market([Stall(UUID(int=0), listings[0].offer.backend, Shelf(listings))])
        matches = market.search(Wish(self.filters, disks, why_not, resources=self.resources))
        return list(dict.fromkeys(match.listing.offer.instance_type for match in matches))


@dataclass(frozen=True)
class Found:
    """The best listings for a need. Each instance type is one thing to rent."""

    listings: Sequence[Listing]
    is_whole: bool  # The market has no others that meet the need.


def merged(stored: Sequence[Listing], need: Need, found: Found) -> list[Listing]:
    """A stored listing goes if the search would have found it, were it still to be had."""
    fresh = {it.offer.instance_type for it in found.listings}
    listings = [*found.listings, *(it for it in stored if it.offer.instance_type not in fresh)]
    ranked = need.rank(listings)
    while not found.is_whole and ranked and ranked[-1] not in fresh:
        ranked.pop()
    gone = set(ranked) - fresh
    return [it for it in listings if it.offer.instance_type not in gone]
