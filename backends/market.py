"""Searching a project's cloud offers. Each hardware and each place is judged once, however many share it."""

import heapq
import math
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import NamedTuple
from uuid import UUID

from backends.fitting import fit, price_of
from backends.matching import OfferFilter, is_among
from backends.offers import Availability, Feature, Hardware, Listing, Offer, Place
from backends.options import Standards
from backends.protocol import Reservation
from backends.resources import Range, ResourcesSpec
from backends.types import BackendType

_LACKS: dict[Availability | None, str] = {
    Availability.NO_QUOTA: "has no quota for",
    Availability.NO_BALANCE: "has no balance for",
}


class Slot(NamedTuple):
    """What a provider can run out of."""

    backend: str
    region: str
    zone: str | None
    instance_type: str
    gpus: str  # One type of GCP's comes with several.
    spot: bool

    @classmethod
    def of(cls, offer: Offer, zone: str | None) -> "Slot":
        gpus = offer.hardware.gpus
        named = f"{len(gpus)}x{gpus[0].name}" if gpus else ""
        return cls(offer.backend, offer.region, zone, offer.instance_type, named, offer.spot)


@dataclass(frozen=True)
class Wish:
    filters: Sequence[OfferFilter]  # All of them must hold.
    disks: Sequence[Range[float]] = ()
    why_not: Callable[[Hardware], str | None] = lambda _: None
    places: Sequence[Collection[Place]] = ()  # It must be in one of each.
    disk_kinds: Sequence[Collection[str]] = ()  # For each mount. It must be able to attach one of each.
    resources: Sequence[ResourcesSpec] = ()  # What a divisible listing is cut down to.
    why_no_containers: str | None = None  # Completes "it rents a container for one job, which ...".
    needs: Collection[Feature] = ()
    nodes: int = 1

    @property
    def reservations(self) -> set[str]:
        return {wanted.reservation for wanted in self.filters if wanted.reservation}

    def allows_backend(self, name: str) -> bool:
        return all(wanted.backends is None or name in wanted.backends for wanted in self.filters)


@dataclass(frozen=True)
class Match:
    account_id: UUID
    listing: Listing
    hardware: Hardware  # With the disk that it would get.
    zones: tuple[str | None, ...]
    availability: Availability
    reservations: Sequence[Reservation]

    @property
    def price(self) -> float:
        return price_of(self.listing, self.hardware)

    @property
    def offer(self) -> Offer:
        return replace(self.listing.offer, hardware=self.hardware, price=self.price)


class Shelf:
    """One account's listings, cheapest first, indexed. Building it is slow, so it is kept."""

    def __init__(self, listings: Iterable[Listing]) -> None:
        self.listings = sorted(listings, key=lambda listing: listing.offer.price)
        self.prices = [listing.offer.price for listing in self.listings]
        # A sample of each kind and each place, and for each listing which samples stand for it.
        self.kinds, self.kind_of = self._group(
            lambda it: (
                it.offer.instance_type,
                it.offer.hardware,
                it.offer.disk_kinds,
                it.disk_range_gb,
                it.needs_reservation,
                it.offer.is_container,
                it.traits,
            )
        )
        self.places, self.place_of = self._group(lambda it: (it.offer.region, it.zones, it.offer.spot))
        self.is_scored = any(sample.traits.score is not None for sample in self.kinds)
        self.charges_for_disks = any(listing.disk_price for listing in self.listings)
        self.lacking = {
            row for row, it in enumerate(self.listings) if it.availability is not Availability.AVAILABLE
        }

    def _group(self, key: Callable[[Listing], object]) -> tuple[list[Listing], list[int]]:
        first: dict[object, tuple[int, Listing]] = {}
        numbers = [first.setdefault(key(listing), (len(first), listing))[0] for listing in self.listings]
        return [listing for _, listing in first.values()], numbers


@dataclass(frozen=True)
class Stall:
    account_id: UUID
    backend: BackendType
    shelf: Shelf
    reservations: Mapping[str, Sequence[Reservation]] = field(default_factory=dict)  # By the name asked for.
    trouble: str = ""  # Why its offers may be missing or old.
    asked_at: Mapping[str, datetime] | None = None  # By each need searched for. None: it takes no searches.
    open_questions: Collection[str] = ()  # The needs whose answers are on their way.


@dataclass(frozen=True)
class Market:
    stalls: Sequence[Stall] = ()
    # Slots that have just been refused: to any account (None), or to one. No zone means the quota.
    shortages: Collection[tuple[UUID | None, Slot]] = frozenset()
    shows_whole: bool = False  # What is divisible is not cut down to the wish. Only for listing.

    @property
    def troubles(self) -> list[str]:
        return [f"{stall.backend}: {stall.trouble}" for stall in self.stalls if stall.trouble]

    def search(self, wish: Wish) -> "Matches":
        wish = replace(wish, resources=()) if self.shows_whole else wish
        return Matches([_Search(stall, wish, self.shortages) for stall in self.stalls])


@dataclass(frozen=True)
class Matches:
    _searches: Sequence["_Search"]

    def __len__(self) -> int:
        return sum(len(search.rows) for search in self._searches)

    def __iter__(self) -> Iterator[Match]:
        """Available before unavailable, and cheapest first. A marketplace's own may come by score."""
        yield from self.available()
        yield from self._merged(is_available=False)

    def __reversed__(self) -> Iterator[Match]:
        yield from self._merged(is_available=False, reverse=True)
        yield from self._merged(is_available=True, reverse=True)

    def available(self) -> Iterator[Match]:
        return self._merged(is_available=True)

    @property
    def max_price(self) -> float | None:
        return max((search.max_price for search in self._searches if search.rows), default=None)

    @property
    def why_none(self) -> str:
        """Why none is available."""
        if not self._searches:
            return "the project has no backend"
        return "; ".join(f"{search.stall.backend} {search.why_none()}" for search in self._searches)

    def _merged(self, *, is_available: bool, reverse: bool = False) -> Iterator[Match]:
        each = (search.matches(is_available=is_available, reverse=reverse) for search in self._searches)
        return heapq.merge(*each, key=lambda match: match.price, reverse=reverse)


class _Search:
    def __init__(self, stall: Stall, wish: Wish, shortages: Collection[tuple[UUID | None, Slot]]) -> None:
        self.stall, self._wish = stall, wish
        self._short = {slot for whose, slot in shortages if whose in (None, stall.account_id)}
        if wish.reservations:  # Its machines are set aside, whatever else has run out.
            self._short = set()
        self._short_types = {slot.instance_type for slot in self._short}
        names = wish.reservations
        self._reservations = stall.reservations.get(min(names), ()) if len(names) == 1 else ()
        shelf = stall.shelf
        options = (entry for wanted in wish.filters for entry in wanted.backend_options or ())
        self._standards = Standards.of([entry for entry in options if entry.type == stall.backend])
        is_wanted = wish.allows_backend(stall.backend)
        self._zones = [self._zones_at(sample) for sample in shelf.places] if is_wanted else []
        samples = shelf.kinds if any(self._zones) else []
        self._hardware = [None if self._why_unfit(it) else self._hardware_of(it) for it in samples]
        self.rows = self._find_rows()
        if shelf.is_scored and self._standards.is_by_score:
            self.rows.sort(key=lambda row: -(shelf.listings[row].traits.score or 0))

    @property
    def max_price(self) -> float:
        shelf = self.stall.shelf
        return max(map(self._price, self.rows)) if shelf.charges_for_disks else shelf.prices[max(self.rows)]

    def matches(self, *, is_available: bool, reverse: bool) -> Iterator[Match]:
        shelf, is_plain = self.stall.shelf, not self._reservations
        for row in reversed(self.rows) if reverse else self.rows:
            # Most rows are settled by their listing alone, without building a match.
            is_settled = is_plain and shelf.listings[row].offer.instance_type not in self._short_types
            if is_settled and (row in shelf.lacking) == is_available:
                continue
            match = self._match(row)
            if (match.availability is Availability.AVAILABLE) == is_available:
                yield match

    def why_none(self) -> str:
        shelf = self.stall.shelf
        if not self._wish.allows_backend(self.stall.backend):
            return "is ruled out by `backends`"
        if self.rows:
            lacks = {self._match(row).availability for row in self.rows}
            why = f"{_LACKS.get(lacks.pop() if len(lacks) == 1 else None, 'is out of')} the offers that match"
        elif not shelf.listings:
            why = "lists no offers"
        elif self._wish.reservations and not self._reservations:
            why = f"has no active reservation {' and '.join(sorted(self._wish.reservations))}"
        elif not any(self._zones):
            why = "has no offer for that region, zone, `spot_policy` and volumes"
        elif not any(self._hardware) and (near := self._nearest_miss()):
            why = f"has no offer for those `resources` and `instance_types` that {self._why_unfit(near)}"
        elif not any(self._hardware):
            why = "has no offer for those `resources` and `instance_types`"
        else:
            why = "has no such offer in that region and zone, under that `spot_policy` and `max_price`"
        return f"{why} ({self.stall.trouble})" if self.stall.trouble else why

    def _nearest_miss(self) -> Listing | None:
        """It has the hardware. Several nodes are told why no group will do, and one why no single machine."""
        samples, wants_group = filter(self._hardware_of, self.stall.shelf.kinds), self._wish.nodes > 1
        return min(samples, key=lambda it: bool(it.traits.group_sizes) != wants_group, default=None)

    def _find_rows(self) -> list[int]:
        shelf, zones, hardware = self.stall.shelf, self._zones, self._hardware
        if not any(hardware):
            return []
        limit = min((it.max_price for it in self._wish.filters if it.max_price is not None), default=math.inf)
        cheap = zip(range(bisect_right(shelf.prices, limit)), shelf.kind_of, shelf.place_of, strict=False)
        rows = [row for row, kind, place in cheap if hardware[kind] and zones[place]]
        if shelf.charges_for_disks:  # Its own order is by the price without a disk.
            rows = sorted((row for row in rows if self._price(row) <= limit), key=self._price)
        return [row for row in rows if self._match(row).zones] if self._reservations else rows

    def _fitted(self, row: int) -> tuple[Listing, Hardware]:
        hardware = self._hardware[self.stall.shelf.kind_of[row]]
        assert hardware is not None
        return self.stall.shelf.listings[row], hardware

    def _price(self, row: int) -> float:
        return price_of(*self._fitted(row))

    def _match(self, row: int) -> Match:
        shelf = self.stall.shelf
        listing, hardware = self._fitted(row)
        offer, zones, availability = listing.offer, self._zones[shelf.place_of[row]], listing.availability
        if listing.traits.is_divisible:  # A shortage is recorded for the share that was tried.
            offer = replace(offer, hardware=hardware)
        reservations = [
            it for it in self._reservations if it.instance_type == offer.instance_type and it.zone in zones
        ]
        if self._reservations:  # The quota for them was spent when they were reserved.
            zones, availability = tuple(it.zone for it in reservations), Availability.AVAILABLE
            stocked: tuple[str | None, ...] = tuple(it.zone for it in reservations if it.has_room)
        else:
            stocked = tuple(zone for zone in zones if Slot.of(offer, zone) not in self._short)
            if any(zones) and Slot.of(offer, None) in self._short:
                availability = Availability.NO_QUOTA
        if not stocked and availability is Availability.AVAILABLE:
            availability = Availability.NOT_AVAILABLE
        return Match(self.stall.account_id, listing, hardware, stocked or zones, availability, reservations)

    def _zones_at(self, sample: Listing) -> tuple[str | None, ...]:
        offer, wish = sample.offer, self._wish
        if (
            not self._allows("regions", offer.region)
            or any(wanted.spot not in (None, offer.spot) for wanted in wish.filters)
            or (wish.reservations and (offer.spot or not self._reservations))
        ):
            return ()
        return tuple(
            zone
            for zone in sample.zones or (None,)
            if self._allows("availability_zones", zone)
            and all((offer.backend, offer.region, zone) in places for places in wish.places)
        )

    def _hardware_of(self, sample: Listing) -> Hardware | None:
        instance_type = sample.offer.instance_type
        if self._reservations:
            if all(it.instance_type != instance_type for it in self._reservations):
                return None
        elif sample.needs_reservation:
            return None
        if not self._allows("instance_types", instance_type):
            return None
        hardware = fit(sample, self._wish.disks, self._wish.resources)
        return None if hardware is None or self._wish.why_not(hardware) else hardware

    def _why_unfit(self, sample: Listing) -> str | None:
        """Completes "it has no offer that ..."."""
        wish, offer, traits = self._wish, sample.offer, sample.traits
        if offer.is_container and wish.why_no_containers:
            return f"is a host: it rents a container for one job, which {wish.why_no_containers}"
        # One order serves all nodes of a group.
        lacks = (*traits.lacks, Feature.VOLUMES_BY_NODE) if traits.group_sizes else traits.lacks
        if missing := [feature for feature in wish.needs if feature in lacks]:
            return f"can give {missing[0]}"
        if traits.group_sizes and wish.nodes not in traits.group_sizes:
            sizes = ", ".join(map(str, traits.group_sizes))
            return f"comes in a group of {wish.nodes} `nodes`, only of {sizes}"
        if not all(any(map(offer.takes_disk, kinds)) for kinds in wish.disk_kinds):
            return "can attach the volumes"
        return None if self._standards.are_met_by(traits) else "meets `min_reliability` and `min_score`"

    def _allows(self, name: str, actual: str | None) -> bool:
        lists = (getattr(wanted, name) for wanted in self._wish.filters)
        return all(allowed is None or is_among(actual, allowed) for allowed in lists)
