"""The rows of a search as listings."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from backends.errors import Fatal
from backends.matching import MIB_PER_GB
from backends.offers import Availability, Feature, Gpu, Hardware, Listing, Offer, Traits
from backends.protocol import Json
from backends.resources import CpuArch, GpuVendor
from backends.types import BackendType
from backends.vastai.names import gpu_name, region_of

LEAST_DISK_GB = 8
LEAST_BID, HIGHEST_BID = 0.001, 128
HOURS_A_MONTH = 720
SEVERAL_ROWS = 4
LACKS = tuple(feature for feature in Feature if feature is not Feature.REGISTRY_AUTH)

# A card that is sold with one of these sizes may report up to 7% less, which error correction takes.
_SOLD_SIZES_GB = (16, 24, 48, 141, 180, 270)
LEAST_REPORTED_SHARE = 0.93

logger = logging.getLogger(__name__)


class _Row(BaseModel):
    """Hosts report these themselves, and any may be null."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    id: int
    gpu_name: Annotated[str, Field(pattern=r"^[\w .+-]{1,60}$")]
    num_gpus: Annotated[int, Field(ge=1, le=1024)]
    gpu_ram: Annotated[float, Field(gt=0)]  # In MiB, of one.
    compute_cap: int
    cpu_arch: str | None = None
    cpu_cores: Annotated[float, Field(gt=0)]
    cpu_cores_effective: Annotated[float, Field(ge=1)]
    cpu_ram: Annotated[float, Field(gt=0)]  # In thousandths of a GB, of the whole machine.
    disk_space: Annotated[float, Field(ge=LEAST_DISK_GB)]
    dph_base: Annotated[float, Field(gt=0)]
    min_bid: float | None = None
    storage_cost: Annotated[float, Field(ge=0)]  # For a GB and month.
    reliability: float | None = None
    score: float | None = None


def listings_of(rows: Sequence[Json], availability: Availability) -> list[Listing]:
    """A row that makes no sense is left out. If none of several does, the API has changed."""
    listings, flaw = [], ""
    for row in rows:
        try:
            listings += _listings(_Row.model_validate(row), region_of(row), availability)
        except ValidationError as error:
            flaw = f"`{error.errors()[0]['loc'][0]}`"
            logger.debug("Offer %s of Vast.ai is left out for its %s", row.get("id"), flaw)
    if len(rows) >= SEVERAL_ROWS and not listings:
        raise Fatal(f"None of Vast.ai's offers can be read. One has a bad {flaw}.")
    return listings


def _listings(row: _Row, region: str, availability: Availability) -> list[Listing]:
    offer = Offer(BackendType.VASTAI, region, str(row.id), _hardware(row), row.dph_base, is_container=True)
    on_demand = Listing(
        offer,
        disk_range_gb=(LEAST_DISK_GB, int(row.disk_space)),
        availability=availability,
        details={"price": row.dph_base},
        traits=Traits(LACKS, reliability=row.reliability or 0, score=max(row.score or 0, 0)),
        disk_price=row.storage_cost / HOURS_A_MONTH,
    )
    if not row.min_bid or row.min_bid > HIGHEST_BID:
        return [on_demand]
    bid = max(row.min_bid, LEAST_BID)
    return [on_demand, replace(on_demand, offer=replace(offer, price=bid, spot=True), details={"price": bid})]


def _hardware(row: _Row) -> Hardware:
    reported_gb = row.gpu_ram / MIB_PER_GB
    size_gb = next(
        (it for it in _SOLD_SIZES_GB if it * LEAST_REPORTED_SHARE <= reported_gb <= it), round(reported_gb)
    )
    capability = row.compute_cap // 100, row.compute_cap % 100 // 10
    gpu = Gpu(GpuVendor.NVIDIA, gpu_name(row.gpu_name), size_gb * MIB_PER_GB, capability)
    share = min(row.cpu_cores_effective / row.cpu_cores, 1)
    return Hardware(
        cpus=int(row.cpu_cores_effective),
        memory_mib=int(row.cpu_ram * share / 1000 * MIB_PER_GB),
        disk_mib=0,
        gpus=(gpu,) * row.num_gpus,
        arch=CpuArch.ARM if row.cpu_arch == "arm64" else CpuArch.X86,
    )
