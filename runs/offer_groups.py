"""A plan's offers in groups, for `dstack offer --group-by` and the admin."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from backends.offers import Offer
from backends.resources import GpuVendor
from runs.planning import PlanOffer

USABLE = frozenset({"available", "idle"})


class GpuModel(NamedTuple):
    name: str
    memory_mib: int
    vendor: GpuVendor


class Item(NamedTuple):
    offer: Offer
    availability: str
    amount: int  # Of one model of GPU, or of CPUs.

    @property
    def unit_price(self) -> float:
        return self.offer.price / self.amount


def group_by_gpu(offers: Iterable[PlanOffer], by: Collection[str]) -> list[tuple[GpuModel, list[Item]]]:
    """`by` splits them further. A machine with several models is in the group of each."""
    groups = defaultdict(list)
    for each in offers:
        models = Counter((gpu.name, gpu.memory_mib, gpu.vendor) for gpu in each.offer.hardware.gpus)
        for model, count in models.items():
            item = Item(each.offer, each.availability, count)
            groups[model, _key(item, by)].append(item)
    return [(GpuModel(*model), items) for (model, _), items in groups.items()]


def group_by_cpu(offers: Iterable[PlanOffer], by: Collection[str]) -> list[list[Item]]:
    groups = defaultdict(list)
    for each in offers:
        item = Item(each.offer, each.availability, each.offer.hardware.cpus)
        groups[_key(item, by)].append(item)
    return list(groups.values())


def _key(item: Item, by: Collection[str]) -> tuple[object, ...]:
    offer = item.offer
    return "backend" in by and offer.backend, "region" in by and offer.region, "count" in by and item.amount
