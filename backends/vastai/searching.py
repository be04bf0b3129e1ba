"""A search for what one run needs. Its filters are never stricter than the need, which is checked later."""

from collections.abc import Iterator
from typing import Any

from backends.matching import MIB_PER_GB, is_among
from backends.needs import Found, Need
from backends.offers import Availability, Listing
from backends.options import Standards
from backends.protocol import Json
from backends.resources import CpuArch, GpuSpec, GpuVendor, Range
from backends.vastai.api import OFFER_ID, Ration, VastApi
from backends.vastai.config import VastConfig
from backends.vastai.listings import LEAST_REPORTED_SHARE, listings_of
from backends.vastai.names import country_of, region_of, spellings_of
from backends.vastai.sampling import is_free, scope_of

ROWS_A_SEARCH = 16
MAX_SEARCHES = 3

Condition = tuple[str, str, Any]  # A column, an operator and a value.


def search_for(api: VastApi, config: VastConfig, need: Need) -> Found:
    """It may take several, as a search knows no places, no shares of memory and no prices with a disk."""
    query = _query(config, need)
    if any(tests.get("in") == [] for tests in query.values()):
        return Found([], is_whole=True)
    request = query | {"order": [_order(need)], "limit": ROWS_A_SEARCH}
    places = [it.regions for it in need.filters if it.regions is not None]
    listings: list[Listing] = []
    seen: set[int] = set()
    for _ in range(MAX_SEARCHES):
        api.draw(Ration.SEARCHES)
        rows = api.search_patiently(request | ({"machine_id": {"notin": sorted(seen)}} if seen else {}))
        is_last = len(rows) < ROWS_A_SEARCH
        is_whole = is_last and not listings  # Their machines were left out, and may have larger offers.
        free = (row for row in rows if is_free(row, config))
        kept = [row for row in free if all(is_among(region_of(row), regions) for regions in places)]
        listings += listings_of(kept, Availability.AVAILABLE)
        if is_last or need.rank(listings):
            break
        seen.update(row["machine_id"] for row in rows)
    return Found(listings, is_whole)


def _query(config: VastConfig, need: Need) -> dict[str, Json]:
    query = {column: dict(tests) for column, tests in scope_of(config).items()}
    for column, operator, value in _conditions(need):
        tests = query.setdefault(column, {})
        earlier: Any = tests.get(operator, value)
        if operator == "in":
            tests[operator] = sorted(set(earlier) & set(value))
        else:
            tests[operator] = max(earlier, value) if operator == "gte" else min(earlier, value)
    return query


def _conditions(need: Need) -> Iterator[Condition]:
    yield "reliability", "gte", _standards(need).min_reliability
    for wanted in need.filters:
        if wanted.regions is not None:
            yield "geolocation", "in", [country_of(region) for region in wanted.regions]
        if wanted.instance_types is not None:
            yield OFFER_ID, "in", [int(it) for it in wanted.instance_types if it.isdecimal() and len(it) < 10]
        if wanted.reservation or wanted.availability_zones:
            yield OFFER_ID, "in", []
        if wanted.max_price is not None:
            yield _price_column(need), "lte", wanted.max_price
    for resources in need.resources:
        yield from _within("cpu_cores_effective", resources.cpu.count, slack=1)
        yield "cpu_ram", "gte", (resources.memory.min or 0) * 1000
        yield "disk_space", "gte", (resources.disk and resources.disk.size.min) or 0
        if resources.cpu.arch:
            yield "cpu_arch", "in", ["arm64" if resources.cpu.arch is CpuArch.ARM else "amd64"]
        if resources.gpu:
            yield from _gpu_conditions(resources.gpu)


def _gpu_conditions(gpu: GpuSpec) -> Iterator[Condition]:
    if gpu.vendor not in (None, GpuVendor.NVIDIA) or gpu.count.max == 0:
        yield OFFER_ID, "in", []
    if gpu.name:
        yield "gpu_name", "in", [spelling for name in gpu.name for spelling in spellings_of(name)]
    if gpu.compute_capability:
        yield "compute_cap", "gte", gpu.compute_capability[0] * 100 + gpu.compute_capability[1] * 10
    yield from _within("num_gpus", gpu.count)
    for column, size in (("gpu_ram", gpu.memory), ("gpu_total_ram", gpu.total_memory)):
        if size and size.min:
            yield column, "gte", int(size.min * MIB_PER_GB * LEAST_REPORTED_SHARE)
        if size and size.max:
            yield column, "lte", int(size.max * MIB_PER_GB / LEAST_REPORTED_SHARE)


def _within(column: str, counts: Range[int], *, slack: int = 0) -> Iterator[Condition]:
    """`slack` is for a column with fractions, which an offer rounds down."""
    yield column, "gte", counts.min or 0
    if counts.max is not None:
        yield column, "lte", counts.max + slack


def _order(need: Need) -> list[str]:
    return ["score", "desc"] if _standards(need).is_by_score else [_price_column(need), "asc"]


def _price_column(need: Need) -> str:
    return "dph_total" if any(it.spot is False for it in need.filters) else "min_bid"


def _standards(need: Need) -> Standards:
    return Standards.of([entry for wanted in need.filters for entry in wanted.backend_options or ()])
