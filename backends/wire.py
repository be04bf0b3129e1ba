"""Offers as the client reads them."""

from collections.abc import Sequence
from typing import Annotated, Literal

from typing_extensions import TypedDict

from backends.offers import Offer
from backends.resources import CpuArch, GpuVendor
from backends.types import BackendType
from dstackd.core.specs.schemas import holding

DEFAULT_MAX_OFFERS = 50

# The last two are of instances that exist.
OfferAvailability = Annotated[
    str, holding(Literal["available", "not_available", "no_quota", "no_balance", "idle", "busy"])
]


class GpuReply(TypedDict):
    vendor: GpuVendor
    name: str
    memory_mib: int


class DiskReply(TypedDict):
    size_mib: int


class ResourcesReply(TypedDict):
    cpus: int
    cpu_arch: CpuArch | None
    memory_mib: int
    disk: DiskReply
    gpus: list[GpuReply]
    spot: bool


class InstanceTypeReply(TypedDict):
    name: str
    resources: ResourcesReply


class OfferReply(TypedDict):
    """A machine that can be launched, or some `blocks` of an instance that exists."""

    backend: BackendType
    instance: InstanceTypeReply
    region: str
    price: float
    """In dollars an hour."""
    availability: OfferAvailability
    availability_zones: list[str] | None
    blocks: int
    total_blocks: int


def present_offer(
    offer: Offer,
    *,
    availability: str,
    blocks: int = 1,
    total_blocks: int = 1,
    zones: Sequence[str | None] = (),
) -> OfferReply:
    return {
        "backend": offer.backend,
        "instance": present_instance_type(offer),
        "region": offer.region,
        "price": offer.price,
        "availability": availability,
        "availability_zones": list(filter(None, zones or [offer.availability_zone])) or None,
        "blocks": blocks,
        "total_blocks": total_blocks,
    }


def present_instance_type(offer: Offer) -> InstanceTypeReply:
    hardware = offer.hardware
    gpus: list[GpuReply] = [
        {"vendor": gpu.vendor, "name": gpu.name, "memory_mib": gpu.memory_mib} for gpu in hardware.gpus
    ]
    resources: ResourcesReply = {
        "cpus": hardware.cpus,
        "cpu_arch": hardware.arch,
        "memory_mib": hardware.memory_mib,
        "disk": {"size_mib": hardware.disk_mib},
        "gpus": gpus,
        "spot": offer.spot,
    }
    return {"name": offer.instance_type, "resources": resources}
