"""Network volumes. One lies in a secure data centre, where any number of pods can mount it."""

from collections.abc import Sequence

from backends.capabilities import Disk, DiskOrder, DiskState
from backends.errors import Fatal
from backends.offers import HOURS_PER_MONTH
from backends.protocol import Json
from backends.runpod.api import RunpodApi
from backends.runpod.stock import data_centres

SMALLEST_GB, LARGEST_GB = 10, 4096


def zones(api: RunpodApi, region: str) -> Sequence[str]:
    return [""] if data_centres(api).get(region, {}).get("networkVolumeTypes") else []


def create(api: RunpodApi, name: str, order: DiskOrder) -> Disk:
    if not SMALLEST_GB <= order.size_gb <= LARGEST_GB:
        raise Fatal(
            f"A Runpod volume has {SMALLEST_GB} to {LARGEST_GB:,} GB, not {order.size_gb:,}. Change `size`."
        )
    body = {"name": name, "size": order.size_gb, "dataCenter": order.region}
    return find(api, order.region, name=name) or as_disk(api.create("/network-volumes", body))


def find(api: RunpodApi, region: str, *, disk_id: str | None = None, name: str | None = None) -> Disk | None:
    named = (it for it in every_volume(api) if it["id"] == disk_id or (name and it["name"].startswith(name)))
    return next((disk for disk in map(as_disk, named) if disk.region == region), None)


def every_volume(api: RunpodApi) -> list[Json]:
    return api.every("/network-volumes", "networkVolumes")


def as_disk(volume: Json) -> Disk:
    size_gb = volume["size"]
    monthly = 0.07 * min(size_gb, 1000) + 0.05 * max(size_gb - 1000, 0)  # The API has no prices.
    price = monthly / HOURS_PER_MONTH if volume["type"] == "STANDARD" else None
    region = volume["dataCenter"].upper()
    return Disk(volume["id"], region, "", size_gb, DiskState.READY, price, is_shared=True)
