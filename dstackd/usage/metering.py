"""Splits what a machine or volume cost among those who held it. No ORM, clock or I/O."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from enum import StrEnum
from itertools import pairwise
from typing import Any, NamedTuple
from uuid import UUID

from dstackd.core.specs.sharing import HALF_LIFE, decayed

UNUSED_BELOW_PERCENT = 5
SAMPLE_REACH = 1.5  # In intervals. The next sample may be a little late without leaving a gap.


class Kind(StrEnum):
    JOB = "job"
    IDLE = "idle"  # A machine, or the part of it, that no job held.
    VOLUME = "volume"
    GATEWAY = "gateway"


class Key(NamedTuple):
    day: date
    project_id: UUID
    user_id: UUID | None
    kind: Kind
    gpu: str


class Amounts(NamedTuple):
    gpu_hours: float = 0.0  # That jobs held.
    sampled_gpu_hours: float = 0.0  # Of those, the ones that samples cover.
    unused_gpu_hours: float = 0.0  # Of those in turn, the ones in which the GPU did nothing.
    idle_gpu_hours: float = 0.0  # That no job held.
    cost: float = 0.0
    unused_cost: float = 0.0  # The part of the cost that went on unused GPUs.
    idle_cost: float = 0.0  # The part that went on machines, or shares of them, that no job held.

    def plus(self, other: "Amounts") -> "Amounts":
        return Amounts(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))


class Span(NamedTuple):
    start: datetime
    end: datetime

    @property
    def hours(self) -> float:
        return max((self.end - self.start) / timedelta(hours=1), 0.0)

    def within(self, other: "Span") -> "Span":
        return Span(max(self.start, other.start), min(self.end, other.end))


class Stretch(NamedTuple):
    """A time in which a job's samples said the same."""

    span: Span
    sampled_gpus: int
    unused_gpus: int


@dataclass(frozen=True)
class Tenancy:
    """A job's time on a machine."""

    span: Span
    project_id: UUID
    user_id: UUID
    share: float  # Of the machine's price.
    gpus: int = 0
    gpu: str = ""
    stretches: Sequence[Stretch] = ()


@dataclass(frozen=True)
class Asset:
    """Something that is paid for by the hour."""

    span: Span  # The time that is to be recorded.
    project_id: UUID
    kind: Kind  # Of what no job holds.
    prices: Sequence[tuple[datetime, float]]  # Each from its time on, in order. Before the first it is free.
    gpus: int = 0
    gpu: str = ""
    tenancies: Sequence[Tenancy] = ()


def decide_entries(assets: Iterable[Asset]) -> dict[Key, Amounts]:
    """What to add to the ledger. The costs add up to the assets' own."""
    entries: defaultdict[Key, Amounts] = defaultdict(Amounts)
    for asset in assets:
        for piece in _pieces(asset):
            for key, amounts in _split(asset, piece):
                if any(amounts):
                    entries[key] = entries[key].plus(amounts)
    return dict(entries)


def decide_consumption(assets: Iterable[Asset], *, until: datetime) -> dict[tuple[UUID, UUID], float]:
    """GPU-hours by project and user, each moment aged by itself. So it is the same however time is cut up."""
    mean_life_hours = HALF_LIFE / timedelta(hours=1) / math.log(2)
    gpu_hours: defaultdict[tuple[UUID, UUID], float] = defaultdict(float)
    for asset in assets:
        for each in asset.tenancies:
            if each.gpus and (held := each.span.within(asset.span)).hours:
                at_start, at_end = (decayed(each.gpus, age=until - moment) for moment in held)
                gpu_hours[each.project_id, each.user_id] += (at_end - at_start) * mean_life_hours
    return dict(gpu_hours)


def decide_stretches(
    samples: Iterable[tuple[datetime, Sequence[int | None]]], *, interval: timedelta
) -> list[Stretch]:
    """Takes a job's samples in order. Each speaks until the next, unless that is late or never comes."""
    stretches: list[Stretch] = []
    for taken_at, percents in samples:
        known = [percent for percent in percents if percent is not None]
        counts = len(known), sum(percent < UNUSED_BELOW_PERCENT for percent in known)
        start = taken_at
        if stretches and taken_at <= stretches[-1].span.end:
            last = stretches.pop()
            if (last.sampled_gpus, last.unused_gpus) == counts:
                start = last.span.start
            else:
                stretches.append(last._replace(span=Span(last.span.start, taken_at)))
        stretches.append(Stretch(Span(start, taken_at + interval * SAMPLE_REACH), *counts))
    return stretches


def gpu_type(gpus: Iterable[Mapping[str, Any]]) -> str:
    """Such as `H100:80GB`, from GPUs as they are stored. A mix of kinds is a type of its own."""
    kinds = {(gpu["name"], gpu["memory_mib"]) for gpu in gpus}
    return " + ".join(sorted({f"{name}:{round(memory_mib / 1024)}GB" for name, memory_mib in kinds}))


def next_midnight(moment: datetime) -> datetime:
    return datetime.combine(moment.astimezone(UTC).date() + timedelta(days=1), time(), UTC)


def _pieces(asset: Asset) -> list[Span]:
    """Each lies within one day, and has one price."""
    start, end = asset.span
    if start >= end:
        return []
    cuts = {start, end, *(since for since, _ in asset.prices if start < since < end)}
    midnight = start
    while (midnight := next_midnight(midnight)) < end:
        cuts.add(midnight)
    return [Span(*pair) for pair in pairwise(sorted(cuts))]


def _split(asset: Asset, piece: Span) -> Iterable[tuple[Key, Amounts]]:
    day, hours = piece.start.astimezone(UTC).date(), piece.hours
    price = next((price for since, price in reversed(asset.prices) if since <= piece.start), 0.0)
    held = [(each, overlap) for each in asset.tenancies if (overlap := each.span.within(piece).hours)]
    paid_hours = sum(each.share * overlap for each, overlap in held)
    # Two workers' clocks may differ, so that one job seems to start before the last has ended.
    rate = price * hours / max(hours, paid_hours)
    for each, overlap in held:
        key = Key(day, each.project_id, each.user_id, Kind.JOB, each.gpu or asset.gpu)
        yield key, _of_job(each, piece, overlap, rate * each.share)
    cost = price * _rest(hours, paid_hours)
    rest = Amounts(
        idle_gpu_hours=_rest(asset.gpus * hours, sum(each.gpus * overlap for each, overlap in held)),
        cost=cost,
        idle_cost=cost if asset.kind is Kind.IDLE else 0.0,
    )
    yield Key(day, asset.project_id, None, asset.kind, asset.gpu), rest


def _of_job(tenancy: Tenancy, piece: Span, hours: float, price: float) -> Amounts:
    held = tenancy.span.within(piece)
    sampled = unused = 0.0
    for span, sampled_gpus, unused_gpus in tenancy.stretches:
        overlap = span.within(held).hours
        sampled += min(sampled_gpus, tenancy.gpus) * overlap
        unused += min(unused_gpus, tenancy.gpus) * overlap
    return Amounts(
        gpu_hours=tenancy.gpus * hours,
        sampled_gpu_hours=sampled,
        unused_gpu_hours=unused,
        cost=price * hours,
        unused_cost=unused and price * unused / tenancy.gpus,
    )


def _rest(whole: float, taken: float) -> float:
    """Three thirds leave nothing, whatever floats make of them."""
    return whole - taken if taken < whole * (1 - 1e-12) else 0.0
