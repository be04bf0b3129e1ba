"""The price catalogue's rows, with Runpod's stock and prices of the moment."""

import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from backends.matching import MIB_PER_GB
from backends.offers import Availability, Feature, Listing, Offer, PriceRow, Traits, without_balance
from backends.protocol import Survey
from backends.runpod.api import RunpodApi
from backends.runpod.config import ANY_COUNTRY, RunpodConfig, is_community
from backends.runpod.stock import Question, Supply, is_out_of_credit
from backends.types import BackendType

CLUSTER_FLAG = "runpod-cluster"
KNOWN_FLAGS = {CLUSTER_FLAG, "runpod-cpu"}
LARGEST_DISK_GB = 16 * 1024  # Runpod states no limit. A host that has less refuses the launch.
CALLS_AT_ONCE = 16  # There is one for each count of GPUs or CPUs, and a plan waits for them all.

_NO_POD_HAS = (Feature.PRIVILEGED, Feature.INSTANCE_VOLUMES)


def survey(api: RunpodApi, config: RunpodConfig, rows: Iterable[PriceRow]) -> Survey:
    usable = [row for row in rows if _is_usable(row)]
    wanted = [row for row in (*usable, *_in_any_country(usable)) if config.has_region(row.location)]
    is_broke = is_out_of_credit(api)
    api.require_spare_calls()
    questions = list(dict.fromkeys(map(_question, wanted)))
    with ThreadPoolExecutor(CALLS_AT_ONCE) as pool:
        answers = dict(zip(questions, pool.map(lambda it: it.ask(api), questions), strict=True))
    listings = [_listing(row, answers[_question(row)].get(_type_id(row), Supply())) for row in wanted]
    return Survey(without_balance(listings) if is_broke else listings)


def flavour_of(instance_type: str) -> str:
    """The catalogue adds the CPUs and the memory to its name, as in `cpu3c-2-4`."""
    return re.sub(r"-\d+-\d+$", "", instance_type)


def _is_usable(row: PriceRow) -> bool:
    if row.spot or not row.flags <= KNOWN_FLAGS:
        return False
    is_secure, cpus = not is_community(row.location), row.hardware.cpus
    if CLUSTER_FLAG in row.flags:
        return is_secure and bool(row.hardware.gpus and _group_sizes(row))
    return bool(row.hardware.gpus) or (is_secure and cpus > 1 and cpus.bit_count() == 1)


def _in_any_country(rows: Iterable[PriceRow]) -> Iterator[PriceRow]:
    """For each type and count, what the smallest of the community's machines has."""
    least: dict[tuple[str, int], PriceRow] = {}
    for row in sorted(rows, key=lambda it: (it.hardware.memory_mib, it.hardware.cpus)):
        if is_community(row.location):
            least.setdefault((row.instance_type, len(row.hardware.gpus)), row)
    return (replace(row, location=ANY_COUNTRY) for row in least.values())


def _group_sizes(row: PriceRow) -> tuple[int, ...]:
    counts = row.provider_data.get("pod_counts")
    if CLUSTER_FLAG not in row.flags or not isinstance(counts, list):
        return ()
    return tuple(count for count in counts if isinstance(count, int) and count > 1)


def _question(row: PriceRow) -> Question:
    return Question.about(row.hardware, row.location, product="CLUSTER" if _group_sizes(row) else "POD")


def _type_id(row: PriceRow) -> str:
    return row.instance_type if row.hardware.gpus else flavour_of(row.instance_type)


def _listing(row: PriceRow, supply: Supply) -> Listing:
    hardware, price = row.hardware, row.price
    if sizes := _group_sizes(row):  # Runpod's API has no prices for clusters.
        traits = Traits((*_NO_POD_HAS, Feature.SEVERAL_VOLUMES, Feature.VOLUMES_BY_NODE), sizes)
    else:
        storage = (Feature.VOLUMES,) if is_community(row.location) else ()
        traits = Traits((*_NO_POD_HAS, Feature.NODES, *storage, Feature.MANY_VOLUMES))
        if supply.unit_price:
            price = round(supply.unit_price * (len(hardware.gpus) or hardware.cpus), 6)
    return Listing(
        Offer(BackendType.RUNPOD, row.location, row.instance_type, hardware, price, is_container=True),
        disk_range_gb=(1, hardware.disk_mib // MIB_PER_GB or LARGEST_DISK_GB),  # A CPU row has its limit.
        availability=Availability.AVAILABLE if supply.reaches(row.location) else Availability.NOT_AVAILABLE,
        traits=traits,
    )
