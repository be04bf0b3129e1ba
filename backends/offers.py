"""A machine that can be had, as plain values."""

from dataclasses import dataclass

from backends.resources import CpuArch, GpuVendor
from backends.types import BackendType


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
