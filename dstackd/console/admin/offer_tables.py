"""Offers, as the pages of offers and of plans show them."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, islice
from typing import Any

from backends.wire import DEFAULT_MAX_OFFERS
from dstackd.core.admin.cells import Tone, badge
from dstackd.core.admin.sections import Section, Table
from dstackd.core.text import as_sentences
from fleets.admin.hardware import describe_gpus, gigabytes, hourly
from runs.planning import PlanOffer, PlanOffers

_HEADERS = ("backend", "region", "type", "GPUs", "CPUs", "memory", "disk", "spot", "an hour", "availability")
_TONES: dict[str, Tone] = {"available": "good", "idle": "good", "busy": "waiting"}


def offer_sections(
    title: str, offers: PlanOffers, why_none: str, problems: Sequence[str], most: int = DEFAULT_MAX_OFFERS
) -> list[Section]:
    # A rack's hosts are all alike, and would push the clouds' offers off the page.
    alike = Counter(map(_cells, offers.existing))
    clouds = ((_cells(PlanOffer.of(match)), 1) for match in offers.cloud)
    shown = list(islice(chain(alike.items(), clouds), most))
    rows = [(*cells, availability_badge(availability, count)) for (*cells, availability), count in shown]
    if len(offers) > (total := sum(count for _, count in shown)):
        title += f": the first {total} of {len(offers):,}, at up to {hourly(offers.max_price or 0)}"
    return [
        *problem_sections(problems),
        Table(title, _HEADERS, rows, if_empty=as_sentences(why_none or "None")),
    ]


def problem_sections(problems: Sequence[str]) -> list[Section]:
    rows = [(badge("warning"), problem) for problem in problems]
    return [Table("Some offers may be missing", ("", "backend's problem"), rows)] if rows else []


def availability_badge(availability: str, count: int = 1) -> str:
    text = availability.replace("_", " ")
    return badge(text if count == 1 else f"{count} {text}", _TONES.get(availability, "bad"))


def _cells(each: PlanOffer) -> tuple[Any, ...]:
    offer, hardware = each.offer, each.offer.hardware
    share = f" ({each.blocks} of {each.total_blocks} blocks)" if each.total_blocks > 1 else ""
    return (
        offer.backend,
        offer.region,
        offer.instance_type + share,
        describe_gpus(hardware) or "-",
        hardware.cpus,
        gigabytes(hardware.memory_mib),
        gigabytes(hardware.disk_mib),
        "yes" if offer.spot else "no",
        hourly(offer.price),
        each.availability,
    )
