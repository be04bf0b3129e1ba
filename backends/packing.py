"""Listings as they are stored. What many of them share is written once, and is one object when read."""

import hashlib
import json
import zlib
from collections.abc import Hashable, Iterable
from dataclasses import astuple, dataclass
from typing import Any, TypeVar

from backends.offers import Availability, Feature, Gpu, Hardware, Listing, Offer, Traits
from backends.resources import CpuArch, GpuVendor
from backends.types import BackendType

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Packed:
    data: bytes = b""
    digest: str = ""
    count: int = 0


def pack(listings: Iterable[Listing]) -> Packed:
    """The digest does not depend on the order in which a provider's regions answered."""
    hardware: dict[Hardware, int] = {}
    kinds: dict[tuple[Any, ...], int] = {}
    places: dict[tuple[Any, ...], int] = {}
    details: dict[str, int] = {}
    rows = []
    for listing in sorted(listings, key=_rank):
        offer = listing.offer
        machine = (offer.backend, offer.instance_type, _number(hardware, offer.hardware))
        extras = (offer.disk_kinds, offer.is_container, listing.traits, listing.disk_price)
        kind = _number(kinds, (*machine, listing.disk_range_gb, listing.needs_reservation, *extras))
        where = (offer.region, offer.availability_zone, tuple(listing.zones))
        place = _number(places, (*where, offer.spot, listing.availability))
        own = _number(details, json.dumps(listing.details, sort_keys=True) if listing.details else "{}")
        rows.append((kind, place, own, offer.price))
    if not rows:
        return Packed()
    tables = [[astuple(it) for it in hardware], list(kinds), list(places), list(details), rows]
    text = json.dumps(tables, separators=(",", ":"), default=astuple).encode()
    return Packed(zlib.compress(text), hashlib.sha256(text).hexdigest(), len(rows))


def unpack(data: bytes | memoryview) -> list[Listing]:
    if not data:
        return []
    hardware, kinds, places, details, rows = json.loads(zlib.decompress(data))
    hardware = [_hardware(*fields) for fields in hardware]
    kinds = [_kind(hardware, *fields) for fields in kinds]
    places = [
        (region, zone, tuple(zones), spot, Availability(it)) for region, zone, zones, spot, it in places
    ]
    details = [json.loads(text) for text in details]
    listings = []
    for kind, place, own, price in rows:
        backend, name, machine, disks, needs_reservation, disk_kinds, is_container, *terms = kinds[kind]
        region, zone, zones, spot, availability = places[place]
        offer = Offer(backend, region, name, machine, price, spot, zone, None, disk_kinds, is_container)
        listings.append(Listing(offer, zones, disks, availability, needs_reservation, details[own], *terms))
    return listings


def _rank(listing: Listing) -> tuple[Any, ...]:
    offer = listing.offer
    return offer.price, offer.region, offer.instance_type, offer.spot, listing.zones


def _number(table: dict[Key, int], key: Key) -> int:
    return table.setdefault(key, len(table))


def _kind(
    hardware: list[Hardware],
    backend: str,
    name: str,
    number: int,
    disks: list[int] | None,
    needs_reservation: bool,
    disk_kinds: list[str] | None,
    is_container: bool,
    traits: list[Any],
    disk_price: float,
) -> tuple[Any, ...]:
    attaches = None if disk_kinds is None else tuple(disk_kinds)
    machine = (BackendType(backend), name, hardware[number], disks and tuple(disks))
    return *machine, needs_reservation, attaches, is_container, _traits(*traits), disk_price


def _traits(lacks: list[str], group_sizes: list[int], *others: Any) -> Traits:
    return Traits(tuple(map(Feature, lacks)), tuple(group_sizes), *others)


def _hardware(cpus: int, memory_mib: int, disk_mib: int, gpus: list[Any], arch: str | None) -> Hardware:
    cards = (Gpu(GpuVendor(vendor), name, mib, level and tuple(level)) for vendor, name, mib, level in gpus)
    return Hardware(cpus, memory_mib, disk_mib, tuple(cards), CpuArch(arch) if arch else None)
