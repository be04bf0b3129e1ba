"""`dstack offer --group-by`: a plan's offers, summed up."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NotRequired, TypeVar

from typing_extensions import TypedDict

from backends.resources import CpuArch, GpuVendor
from backends.types import BackendType
from backends.wire import OfferAvailability
from dstackd.core.api.routes import READERS, ProjectCall, Routes
from dstackd.core.api.wire import Body
from dstackd.core.errors import Refused
from runs.api.runs import PlanRunBody
from runs.offer_groups import USABLE, Item, group_by_cpu, group_by_gpu
from runs.planning import PlanOffer, plan_run
from runs.specs.older_clients import is_older
from runs.specs.run import RunSpec

routes = Routes()


class ListGpusBody(Body):
    run_spec: RunSpec
    group_by: list[Literal["backend", "region", "count"]] | None = None
    reverse: bool = False
    # As in a plan.
    full_offers: bool = False
    unallocated_resources: bool = False


class SpanReply(TypedDict):
    min: float
    max: float


class GroupReply(TypedDict):
    """It has `backend` and `region` if it is grouped by them, and otherwise `backends` or `regions`."""

    availability: list[OfferAvailability]
    spot: list[Literal["spot", "on-demand"]]
    count: SpanReply
    price: SpanReply
    backend: NotRequired[BackendType]
    backends: NotRequired[list[BackendType]]
    region: NotRequired[str]
    regions: NotRequired[list[str]]


class GpuGroupReply(GroupReply):
    """The offers with one model of GPU. `price` is for each GPU, and `offer_price` for the machine."""

    name: str
    memory_mib: int
    vendor: GpuVendor
    offer_price: NotRequired[SpanReply]


class CpuGroupReply(GroupReply):
    cpu_arch: list[CpuArch]
    memory_mib: SpanReply


class GpusReply(TypedDict):
    gpus: list[GpuGroupReply]
    cpus: NotRequired[list[CpuGroupReply]]
    """In place of `gpus`, for a spec that asks for no GPU."""
    backend_problems: NotRequired[Sequence[str]]


Group = TypeVar("Group", GpuGroupReply, CpuGroupReply)


@routes.project("gpus/list", READERS)
def list_gpus(call: ProjectCall, body: ListGpusBody) -> GpusReply:
    """Sum up the offers that fit a spec, by model of GPU."""
    by = set(body.group_by or ())
    if "region" in by and "backend" not in by:
        raise Refused("Grouping by 'region' needs 'backend' too. Add it to `--group-by`.")
    spec = PlanRunBody(run_spec=body.run_spec, for_offers_only=True).spec_to_plan()
    plan = plan_run(call.project, spec, call.user, offers_only=True, whole_offers=body.full_offers).parts[0]
    gpu = spec.configuration.resources.gpu
    wants_cpus = gpu is not None and gpu.count.max == 0
    gpus = [] if wants_cpus else _in_order(_gpu_rows(plan.offers, by), reverse=body.reverse)
    if is_older(call.client_version):  # On this route, it fails on a field that it does not know.
        for row in gpus:
            del row["offer_price"]
        return {"gpus": gpus}
    answer: GpusReply = {"gpus": gpus, "backend_problems": plan.backend_problems}
    if wants_cpus:
        answer["cpus"] = _in_order(_cpu_rows(plan.offers, by), reverse=body.reverse)
    return answer


def _gpu_rows(offers: Iterable[PlanOffer], by: Collection[str]) -> Iterable[GpuGroupReply]:
    for (name, memory_mib, vendor), items in group_by_gpu(offers, by):
        yield {
            **_summary(items, by, prices=[item.unit_price for item in items]),
            "name": name,
            "memory_mib": memory_mib,
            "vendor": vendor,
            "offer_price": _span([item.offer.price for item in items]),
        }


def _cpu_rows(offers: Iterable[PlanOffer], by: Collection[str]) -> Iterable[CpuGroupReply]:
    for items in group_by_cpu(offers, by):
        yield {
            **_summary(items, by, prices=[item.offer.price for item in items]),
            "cpu_arch": sorted({arch for item in items if (arch := item.offer.hardware.arch)}),
            "memory_mib": _span([item.offer.hardware.memory_mib for item in items]),
        }


def _summary(items: Sequence[Item], by: Collection[str], *, prices: Sequence[float]) -> GroupReply:
    row: GroupReply = {
        "availability": list(dict.fromkeys(item.availability for item in items)),
        "spot": sorted({"spot" if item.offer.spot else "on-demand" for item in items}),
        "count": _span([item.amount for item in items]),
        "price": _span(prices),
    }
    first = items[0].offer
    if "backend" not in by:
        return {**row, "backends": sorted({item.offer.backend for item in items})}
    if "region" not in by:
        return {**row, "backend": first.backend, "regions": sorted({item.offer.region for item in items})}
    return {**row, "backend": first.backend, "region": first.region}


def _span(amounts: Sequence[float]) -> SpanReply:
    return {"min": min(amounts), "max": max(amounts)}


def _in_order(rows: Iterable[Group], *, reverse: bool) -> list[Group]:
    """What can be had comes first. Then the cheapest for each GPU, or in reverse the dearest machines."""

    def rank(row: Mapping[str, Any]) -> tuple[Any, ...]:
        price = row["offer_price" if reverse and "offer_price" in row else "price"]
        sign = -1 if reverse else 1
        place = (row.get("backend", ""), row.get("region", ""), row["count"]["min"], row.get("name", ""))
        return USABLE.isdisjoint(row["availability"]), sign * price["min"], sign * price["max"], place

    return sorted(rows, key=rank)
