"""A sample of the whole market. A search is capped and has no pages, and its rows are rationed."""

from collections import Counter, deque
from dataclasses import dataclass, field

from backends.protocol import Json
from backends.vastai.api import Ration, VastApi
from backends.vastai.config import VastConfig
from backends.vastai.names import country_of, region_of

ROWS_A_SEARCH = 20
MAX_SEARCHES = 8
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


def take_sample(api: VastApi, config: VastConfig) -> list[Json]:
    """The best by score. Each further search leaves out the common models, until the rare ones are in."""
    api.draw(Ration.SAMPLES)
    query = scope_of(config) | {"order": [["score", "desc"]], "limit": ROWS_A_SEARCH}
    bands, kept = deque(map(_Band, _GPU_COUNTS)), {}
    for _ in range(MAX_SEARCHES):
        if not bands:
            break
        band = bands.popleft()
        rows = api.search_patiently(query | band.unseen)
        band.machine_ids.update(row["machine_id"] for row in rows)
        for row in rows:
            if is_free(row, config):
                kept[row["id"]] = row
                band.models[row["gpu_name"] or ""] += 1
        if len(rows) >= ROWS_A_SEARCH:
            bands.append(band)
    return list(kept.values())


def is_free(row: Json, config: VastConfig) -> bool:
    """And in the backend's regions, of which a search knows only the countries."""
    return not row.get("rented") and (not config.regions or region_of(row) in config.regions)


def scope_of(config: VastConfig) -> Json:
    scope: Json = dict(_USABLE)
    if config.community_cloud is False:
        scope["datacenter"] = {"eq": True}
    if config.regions:
        scope["geolocation"] = {"in": sorted(set(map(country_of, config.regions)))}
    return scope
