"""From the catalogue's rows, which are by zone, to what this project can launch in each region."""

from collections.abc import Iterable, Mapping
from typing import Any

from backends.gcp.machine_types import ATTACHED_GPUS, attached_gpus, disk_kinds, series_of
from backends.gcp.networks import Unfit, main_subnet
from backends.gcp.project import Project
from backends.offers import Availability, Listing, Offer, PriceRow
from backends.protocol import Survey
from backends.resources import GpuVendor
from backends.types import BackendType

DISK_RANGE_GB = (20, 32 * 1024)
CALENDAR_MODE = "gcp-dws-calendar-mode"
KNOWN_FLAGS = frozenset({"gcp-a4", "gcp-g4", CALENDAR_MODE})
_CPU_QUOTAS = {"e2": "CPUS", "n1": "CPUS"} | {
    series: f"{series.upper()}_CPUS"
    for series in ("c2", "c2d", "c3", "m1", "m2", "m3", "n2", "n2d", "t2a", "t2d")
}


def survey(project: Project, rows: Iterable[PriceRow]) -> Survey:
    shared = _limits(project.api.call("Projects", "get"))
    usable, unfit = usable_regions(project)
    limits = {region: shared | _limits(project.regions()[region]) for region in usable}
    regions = {zone: region for region in usable for zone in project.zones(region)}
    groups: dict[object, tuple[PriceRow, set[str]]] = {}
    for row in rows:
        if region := regions.get(row.location):
            gpus = row.hardware.gpus
            key = (
                row.instance_type,
                region,
                row.spot,
                row.price,
                row.flags,
                len(gpus),
                gpus and gpus[0].name,
            )
            groups.setdefault(key, (row, set()))[1].add(row.location)
    listings = [
        _listing(row, regions[row.location], zones, limits[regions[row.location]])
        for row, zones in groups.values()
        if _can_launch(row)
    ]
    return Survey(listings, unfit if project.config.regions else {})


def usable_regions(project: Project) -> tuple[list[str], dict[str, str]]:
    """Those that can take a machine, and why the others cannot. Fails if none can."""
    known, wanted = project.regions(), project.config.regions
    usable, unfit = [], {}
    for region in wanted or known:
        try:
            if region not in known or known[region].status == "DOWN":
                raise Unfit(f"GCP has no region {region} in service.")
            main_subnet(project, region)
            usable.append(region)
        except Unfit as error:
            unfit[region] = str(error)
    if unfit and not usable:
        raise Unfit(next(iter(unfit.values())))
    return usable, unfit


def _can_launch(row: PriceRow) -> bool:
    gpus = row.hardware.gpus[:1]
    return (
        row.flags <= KNOWN_FLAGS
        and all(gpu.vendor is GpuVendor.NVIDIA for gpu in gpus)
        and all(gpu.name in ATTACHED_GPUS for gpu in attached_gpus(row.instance_type, gpus))
    )


def _listing(row: PriceRow, region: str, zones: set[str], limits: Mapping[str, float]) -> Listing:
    name = row.instance_type
    return Listing(
        Offer(BackendType.GCP, region, name, row.hardware, row.price, row.spot, disk_kinds=disk_kinds(name)),
        zones=tuple(sorted(zones)),
        disk_range_gb=DISK_RANGE_GB,
        availability=Availability.AVAILABLE if _has_quota(row, limits) else Availability.NO_QUOTA,
        needs_reservation=CALENDAR_MODE in row.flags,
    )


def _limits(holder: Any) -> dict[str, float]:
    """Not what is left of them: that changes with every launch, and a survey is kept for minutes."""
    return {quota.metric: quota.limit for quota in holder.quotas}


def _has_quota(row: PriceRow, limits: Mapping[str, float]) -> bool:
    """GCP does not list the quotas of its newer GPUs and series. Their launches tell."""
    hardware = row.hardware
    needs = []  # The metric, the one that spot machines use where it has been granted, and the amount.
    if metric := _CPU_QUOTAS.get(series_of(row.instance_type)):
        needs.append((metric, "PREEMPTIBLE_CPUS", hardware.cpus))
    if gpus := hardware.gpus:
        is_large_a100 = gpus[0].name == "A100" and gpus[0].memory_mib > 40 * 1024
        metric = f"NVIDIA_{'A100_80GB' if is_large_a100 else gpus[0].name}_GPUS"
        needs += [(metric, f"PREEMPTIBLE_{metric}", len(gpus)), ("GPUS_ALL_REGIONS", "", len(gpus))]
    for metric, spot_metric, amount in needs:
        limit = (row.spot and limits.get(spot_metric)) or limits.get(metric, amount)
        if 0 <= limit < amount:  # -1 is no limit.
            return False
    return True
