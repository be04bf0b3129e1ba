"""Offers as the client reads them."""

from collections.abc import Sequence
from typing import Any

from backends.offers import Offer

DEFAULT_MAX_OFFERS = 50


def present_offer(
    offer: Offer,
    *,
    availability: str,
    blocks: int = 1,
    total_blocks: int = 1,
    zones: Sequence[str | None] = (),
) -> dict[str, Any]:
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


def present_instance_type(offer: Offer) -> dict[str, Any]:
    hardware = offer.hardware
    gpus = [{"vendor": gpu.vendor, "name": gpu.name, "memory_mib": gpu.memory_mib} for gpu in hardware.gpus]
    resources = {
        "cpus": hardware.cpus,
        "cpu_arch": hardware.arch,
        "memory_mib": hardware.memory_mib,
        "disk": {"size_mib": hardware.disk_mib},
        "gpus": gpus,
        "spot": offer.spot,
    }
    return {"name": offer.instance_type, "resources": resources}
