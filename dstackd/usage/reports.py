"""Reads the ledger for somebody."""

import re
from collections.abc import Collection, Sequence
from datetime import date, timedelta
from enum import StrEnum
from typing import Any

from django.db.models import F, QuerySet, Sum
from django.db.models.functions import TruncMonth

from dstackd.core.access import visible_projects
from dstackd.core.errors import Refused
from dstackd.core.models import User
from dstackd.usage.metering import Amounts
from dstackd.usage.models import Entry

MONTH_PATTERN = r"2[0-9]{3}-(0[1-9]|1[0-2])"


class Grouping(StrEnum):
    MONTH = "month"
    DAY = "day"
    PROJECT = "project"
    USER = "user"
    GPU = "gpu"
    KIND = "kind"


Row = tuple[dict[Grouping, str | None], Amounts]  # None: it has no user, or no GPUs.

TIMES = (Grouping.MONTH, Grouping.DAY)

_SOURCES = {
    Grouping.MONTH: TruncMonth("day"),
    Grouping.DAY: F("day"),
    Grouping.PROJECT: F("project__name"),
    Grouping.USER: F("user__name"),
    Grouping.GPU: F("gpu"),
    Grouping.KIND: F("kind"),
}


def read_month(text: str) -> date:
    """Its first day."""
    if not re.fullmatch(MONTH_PATTERN, text):
        raise Refused(f"'{text[:20]}' is not a month. Write it as in 2026-01.")
    return date.fromisoformat(f"{text}-01")


def month_after(month: date) -> date:
    return (month.replace(day=28) + timedelta(days=4)).replace(day=1)


def entries_for(
    user: User, first: date | None, last: date | None, project_names: Collection[str] | None = None
) -> QuerySet[Entry]:
    """From the month `first` through the month `last`. A global admin also gets deleted projects."""
    if first and last and first > last:
        raise Refused(f"The first month, {first:%Y-%m}, is after the last, {last:%Y-%m}. Swap them.")
    entries = Entry.objects.all()
    if not user.is_global_admin:
        entries = entries.filter(project__in=visible_projects(user))
    if project_names is not None:
        entries = entries.filter(project__name__in=project_names)
    if first:
        entries = entries.filter(day__gte=first)
    return entries.filter(day__lt=month_after(last)) if last else entries


def total_of(entries: QuerySet[Entry]) -> Amounts:
    return Amounts(*entries.aggregate(**_sums()).values())


def summarize(
    entries: QuerySet[Entry], group_by: Sequence[Grouping], *, limit: int | None = None
) -> list[Row]:
    """The latest first, and then the dearest."""
    if not group_by:
        return [({}, total_of(entries))]
    labels = {f"by_{grouping}": _SOURCES[grouping] for grouping in group_by}
    times = [f"-by_{grouping}" for grouping in TIMES if grouping in group_by]
    groups = (
        entries.values(**labels).annotate(**_sums()).order_by(*times, "-sum_cost", "-sum_gpu_hours", *labels)
    )
    return [
        (
            {grouping: _label(grouping, group[f"by_{grouping}"]) for grouping in group_by},
            Amounts(*(group[f"sum_{name}"] for name in Amounts._fields)),
        )
        for group in groups[:limit]
    ]


def _sums() -> dict[str, Sum]:
    return {f"sum_{name}": Sum(name, default=0.0) for name in Amounts._fields}


def _label(grouping: Grouping, value: Any) -> str | None:
    return f"{value:%Y-%m}" if grouping is Grouping.MONTH else str(value) if value else None
