"""Which of the market's offers to fetch. A search is capped and has no pages, and its rows are rationed."""

from collections import Counter, deque
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial

from backends.protocol import Json
from backends.vastai.api import VastApi, patiently
from backends.vastai.config import VastConfig
from backends.vastai.names import country_of, region_of

ROWS_A_DAY = 16_000  # Of the account's 20,000. The rest is for launches, checks and Vast.ai's own console.
ROWS_A_SEARCH = 40
MAX_SEARCHES = 12
ENOUGH_OF_A_MODEL = 3

_GPU_COUNTS = ({"eq": 1}, {"gte": 2, "lte": 3}, {"gte": 4, "lte": 7}, {"gte": 8})
_USABLE = {
    "verified": {"eq": True},
    "rentable": {"eq": True},
    "direct_port_count": {"gte": 1},  # For SSH.
    "duration": {"gte": 24 * 3600},
    "inet_down": {"gt": 128},
    "gpu_arch": {"eq": "nvidia"},
    "cuda_max_good": {"gte": 12.8},
    "compute_cap": {"gte": 600},
}


@dataclass(frozen=True)
class Sample:
    rows: list[Json]
    rows_spent: int

    @property
    def good_for(self) -> timedelta:
        """At this pace, the quota lasts the day."""
        return timedelta(days=self.rows_spent / ROWS_A_DAY)


@dataclass
class _Band:
    """The offers with some number of GPUs."""

    gpu_count: Json
    machine_ids: set[int] = field(default_factory=set)
    models: Counter[str] = field(default_factory=Counter)

    @property
    def unseen(self) -> Json:
        common = sorted(name for name, count in self.models.items() if count >= ENOUGH_OF_A_MODEL)
        left_out = {"machine_id": sorted(self.machine_ids), "gpu_name": common}
        return {"num_gpus": self.gpu_count} | {key: {"notin": it} for key, it in left_out.items() if it}


def take_sample(api: VastApi, config: VastConfig) -> Sample:
    """The best by score. Each further search leaves out the common models, until the rare ones are in."""
    query = _scope(config) | {"order": [["score", "desc"]], "limit": ROWS_A_SEARCH}
    bands, kept, spent = deque(map(_Band, _GPU_COUNTS)), {}, 0
    for _ in range(MAX_SEARCHES):
        if not bands:
            break
        band = bands.popleft()
        rows = patiently(partial(api.search, query | band.unseen))
        spent += len(rows)
        band.machine_ids.update(row["machine_id"] for row in rows)
        for row in rows:
            if not row.get("rented") and (not config.regions or region_of(row) in config.regions):
                kept[row["id"]] = row
                band.models[row["gpu_name"] or ""] += 1
        if len(rows) >= ROWS_A_SEARCH:
            bands.append(band)
    return Sample(list(kept.values()), spent)


def _scope(config: VastConfig) -> Json:
    scope: Json = dict(_USABLE)
    if config.community_cloud is False:
        scope["datacenter"] = {"eq": True}
    if config.regions:
        scope["geolocation"] = {"in": sorted(set(map(country_of, config.regions)))}
    return scope
