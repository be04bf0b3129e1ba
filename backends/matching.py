"""Whether an offer will do and, if not, which field rules it out."""

from collections.abc import Collection, Iterator

from backends.offers import Hardware, Offer
from backends.options import BackendOptionsList
from backends.resources import DEFAULT_GPU, GpuSpec, ResourcesSpec
from backends.types import BackendType
from dstackd.core.specs.base import Spec

MIB_PER_GB = 1024


class OfferFilter(Spec):
    """What a run asks of a machine besides its hardware. None leaves the choice open."""

    backends: list[BackendType] | None = None
    regions: list[str] | None = None
    availability_zones: list[str] | None = None
    instance_types: list[str] | None = None
    reservation: str | None = None
    spot: bool | None = None
    max_price: float | None = None
    backend_options: BackendOptionsList | None = None


def offer_mismatch(wanted: OfferFilter, offer: Offer) -> str | None:
    """The reason completes "the instance ...". None means a match."""
    places = {
        "backends": (wanted.backends, offer.backend),
        "regions": (wanted.regions, offer.region),
        "availability_zones": (wanted.availability_zones, offer.availability_zone),
        "instance_types": (wanted.instance_types, offer.instance_type),
    }
    for field, (allowed, actual) in places.items():
        if allowed is not None and not is_among(actual, allowed):
            return f"is ruled out by `{field}`"
    if wanted.reservation not in (None, offer.reservation):
        return "is not in the `reservation`"
    if wanted.spot is not None and wanted.spot != offer.spot:
        return "is ruled out by `spot_policy`"
    if wanted.max_price is not None and offer.price > wanted.max_price:
        return "costs more than `max_price`"
    return None


def hardware_mismatch(wanted: ResourcesSpec, hardware: Hardware) -> str | None:
    """The reason completes "the instance ...". None means a match."""
    return next(_hardware_mismatches(wanted, hardware), None)


def _hardware_mismatches(wanted: ResourcesSpec, hardware: Hardware) -> Iterator[str]:
    yield from _gpu_mismatches(wanted.gpu or DEFAULT_GPU, hardware)
    if wanted.cpu.arch not in (None, hardware.arch):
        yield f"has no {wanted.cpu.arch} CPU"
    if hardware.cpus not in wanted.cpu.count:
        yield f"has {hardware.cpus} CPUs, not {wanted.cpu.count}"
    if (memory := hardware.memory_mib / MIB_PER_GB) not in wanted.memory:
        yield f"has {memory:.4g} GB of memory, not {wanted.memory}"
    # An existing disk that is larger than asked for does no harm and costs nothing more.
    if wanted.disk is not None and (disk := hardware.disk_mib / MIB_PER_GB) < (wanted.disk.size.min or 0):
        yield f"has {disk:.0f} GB of free disk, not {wanted.disk.size}"


def _gpu_mismatches(wanted: GpuSpec, hardware: Hardware) -> Iterator[str]:
    if (count := len(hardware.gpus)) not in wanted.count:
        yield f"has {count} GPUs, not {wanted.count}" if count else "has no GPU"
    for gpu in hardware.gpus:
        if wanted.vendor not in (None, gpu.vendor):
            yield f"has {gpu.vendor} GPUs, not {wanted.vendor}"
        if wanted.name and not is_among(gpu.name, wanted.name):
            yield f"has {gpu.name} GPUs, not {' or '.join(wanted.name)}"
        if wanted.memory is not None and (memory := gpu.memory_mib / MIB_PER_GB) not in wanted.memory:
            yield f"has GPUs of {memory:.4g} GB, not {wanted.memory}"
        if wanted.compute_capability and (gpu.compute_capability or (0, 0)) < wanted.compute_capability:
            yield "has GPUs below the `compute_capability`"
    total = sum(gpu.memory_mib for gpu in hardware.gpus) / MIB_PER_GB
    if wanted.total_memory is not None and total not in wanted.total_memory:
        yield f"has {total:.4g} GB of GPU memory in all, not {wanted.total_memory}"


def is_among(name: str | None, allowed: Collection[str]) -> bool:
    return name is not None and name.lower() in (other.lower() for other in allowed)
