"""A machine that can be had, as plain values."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from backends.resources import CpuArch, GpuVendor
from backends.types import BackendType

FEW_VOLUMES = 4
HOURS_PER_MONTH = 730  # For what is priced by the month.

Place = tuple[str, str, str | None]  # Backend, region and zone.


@dataclass(frozen=True)
class Gpu:
    vendor: GpuVendor
    name: str
    memory_mib: int
    compute_capability: tuple[int, int] | None = None


@dataclass(frozen=True)
class Hardware:
    cpus: int
    memory_mib: int
    disk_mib: int
    gpus: tuple[Gpu, ...] = ()
    arch: CpuArch | None = None


@dataclass(frozen=True)
class Offer:
    backend: BackendType
    region: str
    instance_type: str
    hardware: Hardware
    price: float = 0.0  # In dollars an hour.
    spot: bool = False
    availability_zone: str | None = None
    reservation: str | None = None  # The one that it was launched in, as the user named it.
    disk_kinds: tuple[str, ...] | None = None  # Each `Disk.kind` that it can attach. None: any.
    is_container: bool = False  # The job's image is the machine, which ends with the job.

    @property
    def place(self) -> Place:
        return self.backend, self.region, self.availability_zone

    def takes_disk(self, kind: str) -> bool:
        """An empty `kind` is not known, and rules nothing out."""
        return not kind or self.disk_kinds is None or kind in self.disk_kinds


@dataclass(frozen=True, slots=True)
class PriceRow:
    """A line of the price catalogue. With a `disk_mib` of 0, the user chooses the disk."""

    instance_type: str
    location: str
    price: float
    spot: bool
    hardware: Hardware
    flags: frozenset[str] = frozenset()  # A backend hides a row that has a flag that it does not know.
    provider_data: dict[str, Any] = field(default_factory=dict)


class Availability(StrEnum):
    AVAILABLE = "available"
    NOT_AVAILABLE = "not_available"
    NO_QUOTA = "no_quota"
    NO_BALANCE = "no_balance"


class Feature(StrEnum):
    """What a job may need of a rented container. Each completes "it cannot give ..."."""

    PRIVILEGED = "`privileged` or `docker`"
    INSTANCE_VOLUMES = "instance `volumes`"
    VOLUMES = "network `volumes`"
    SEVERAL_VOLUMES = "more than one of the `volumes`"
    MANY_VOLUMES = f"more than {FEW_VOLUMES} `volumes`"
    VOLUMES_BY_NODE = "each node `volumes` of its own"
    REGISTRY_AUTH = "`registry_auth`"
    NODES = "several `nodes`"


@dataclass(frozen=True, slots=True)
class Traits:
    """How a listing differs from a plain virtual machine."""

    lacks: tuple[Feature, ...] = ()
    group_sizes: tuple[int, ...] = ()  # If any, it comes only as a compute group of one of these sizes.
    is_divisible: bool = False  # Its hardware is what is free, and a job takes only what it asks for.
    # The backend's own ratings, for `backend_options`. The higher score comes first.
    reliability: float | None = None
    score: float | None = None


@dataclass(frozen=True, slots=True)
class Listing:
    """An offer as a backend lists it, before a zone and a disk are chosen."""

    offer: Offer
    zones: tuple[str, ...] = ()  # Empty: the provider has none.
    disk_range_gb: tuple[int, int] | None = None  # None: the disk is the offer's.
    availability: Availability = Availability.AVAILABLE
    needs_reservation: bool = False
    details: dict[str, Any] = field(default_factory=dict)  # The backend's own, as JSON.
    traits: Traits = Traits()
    disk_price: float = 0.0  # In dollars for a GB and hour, on top of the offer's price.


def without_balance(listings: Iterable[Listing]) -> list[Listing]:
    return [replace(it, availability=Availability.NO_BALANCE) for it in listings]
