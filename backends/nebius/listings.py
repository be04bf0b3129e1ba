"""From the catalogue's rows to what this tenant can launch. An instance type is `PLATFORM PRESET`."""

from collections.abc import Iterable, Sequence
from typing import Any

from backends.errors import Fatal
from backends.nebius.quotas import Quotas
from backends.nebius.spot_prices import price_cap
from backends.nebius.tenant import Tenant
from backends.offers import Availability, Listing, Offer, PriceRow
from backends.protocol import Survey
from backends.resources import CpuArch, GpuVendor
from backends.side_by_side import gather
from backends.types import BackendType

DISK_RANGE_GB = (40, 8192)
_ARM_PLATFORMS = "gpu-gb"  # The catalogue calls them x86.


def survey(tenant: Tenant, rows: Iterable[PriceRow]) -> Survey:
    tenant.memo.clear()
    rows = list(rows)
    _check_fabrics(tenant, rows)
    return Survey(*gather(tenant.projects(), lambda region: _listings_in(tenant, region, rows)))


def _check_fabrics(tenant: Tenant, rows: Sequence[PriceRow]) -> None:
    """The API lists none. With a misspelt one, clusters would be paid for without their InfiniBand."""
    known = {fabric for row in rows for fabric in _fabrics(row)}
    if known and (strays := [it for it in tenant.config.fabrics or () if it not in known]):
        raise Fatal(f"`fabrics` has {', '.join(strays)}, but the catalogue only {', '.join(sorted(known))}.")


def _listings_in(tenant: Tenant, region: str, rows: Sequence[PriceRow]) -> list[Listing]:
    offered = tenant.api.every("Platform", parent_id=tenant.project_in(region))
    platforms = {f"{it.metadata.name} {preset.name}": it for it in offered for preset in it.spec.presets}
    quotas = Quotas(tenant, region)
    return [
        _listing(tenant, row, has_quota=quotas.admit(row, platform))
        for row in rows
        if row.location == region
        and (platform := platforms.get(row.instance_type)) is not None
        and _can_launch(row, platform)
    ]


def _can_launch(row: PriceRow, platform: Any) -> bool:
    return (
        not row.flags
        and (not row.spot or platform.status.allowed_for_preemptibles)
        and row.hardware.arch is not CpuArch.ARM
        and not row.instance_type.startswith(_ARM_PLATFORMS)
        and all(gpu.vendor is GpuVendor.NVIDIA for gpu in row.hardware.gpus)
    )


def _listing(tenant: Tenant, row: PriceRow, *, has_quota: bool) -> Listing:
    allowed, cap = tenant.config.fabrics, price_cap(row)
    price = row.price if cap is None else float(cap * len(row.hardware.gpus))
    return Listing(
        Offer(BackendType.NEBIUS, row.location, row.instance_type, row.hardware, price, row.spot),
        disk_range_gb=DISK_RANGE_GB,
        availability=Availability.AVAILABLE if has_quota else Availability.NO_QUOTA,
        details={
            "fabrics": _fabrics(row) if allowed is None else [it for it in allowed if it in _fabrics(row)],
            "price_cap": None if cap is None else str(cap),
        },
    )


def _fabrics(row: PriceRow) -> list[str]:
    fabrics = row.provider_data.get("fabrics")
    return [it for it in fabrics if isinstance(it, str) and it] if isinstance(fabrics, list) else []
