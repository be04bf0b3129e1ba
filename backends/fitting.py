"""How much of a listing a job gets, and at what price."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from backends.matching import MIB_PER_GB
from backends.offers import Hardware, Listing
from backends.resources import Range, ResourcesSpec

DEFAULT_DISK_GB = 100


def fit(listing: Listing, disks: Sequence[Range[float]], wanted: Sequence[ResourcesSpec]) -> Hardware | None:
    """None if it has no such disk."""
    hardware = listing.offer.hardware
    if listing.traits.is_divisible and wanted:
        hardware = _least_share(hardware, wanted)
    if listing.disk_range_gb is None:
        return hardware
    size_gb = _choose_disk_gb(disks, *listing.disk_range_gb)
    return None if size_gb is None else replace(hardware, disk_mib=size_gb * MIB_PER_GB)


def price_of(listing: Listing, hardware: Hardware) -> float:
    """With the disk that `fit` has chosen."""
    disk = listing.disk_price * hardware.disk_mib / MIB_PER_GB
    return round(listing.offer.price + disk, 5) if disk else listing.offer.price


def _least_share(free: Hardware, wanted: Sequence[ResourcesSpec]) -> Hardware:
    """Never more than is free, so that what falls short is found to."""
    gpus = [it.gpu for it in wanted if it.gpu]
    count = _least(gpu.count for gpu in gpus)
    if free.gpus and (total_gb := _least(gpu.total_memory for gpu in gpus if gpu.total_memory)):
        count = max(count, math.ceil(total_gb * MIB_PER_GB / max(free.gpus[0].memory_mib, 1)))
    memory_mib = math.ceil(_least(it.memory for it in wanted) * MIB_PER_GB) or MIB_PER_GB
    return replace(
        free,
        cpus=min(free.cpus, int(_least(it.cpu.count for it in wanted)) or 1),
        memory_mib=min(free.memory_mib, memory_mib),
        gpus=free.gpus[: int(count)],
    )


def _least(ranges: Iterable[Range[int] | Range[float]]) -> float:
    return max((each.min or 0 for each in ranges), default=0)


def _choose_disk_gb(wanted: Sequence[Range[float]], smallest: int, largest: int) -> int | None:
    """The least that is asked for. More than the maximum only where the provider has nothing smaller."""
    most = min((size.max for size in wanted if size.max is not None), default=math.inf)
    least = max((size.min for size in wanted if size.min is not None), default=min(DEFAULT_DISK_GB, most))
    chosen = max(math.ceil(least), smallest)
    return chosen if least <= most and chosen <= largest else None
