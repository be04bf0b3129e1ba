"""The overview over time. Each look goes into a fine, a medium and a coarse step, and fine ones go first."""

from collections.abc import Collection, Iterable, Mapping
from datetime import UTC, datetime, timedelta
from itertools import zip_longest
from typing import NamedTuple
from uuid import UUID

from django.db import transaction
from django.db.models import Q

from dstackd.usage.models import Reading
from dstackd.usage.overview import Level

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class Period(NamedTuple):
    length: timedelta
    step: timedelta

    def start_of_step(self, moment: datetime) -> datetime:
        return moment - (moment - _EPOCH) % self.step

    def starts(self, now: datetime) -> list[datetime]:
        last = self.start_of_step(now)
        return [last - back * self.step for back in range(self.length // self.step, -1, -1)]


PERIODS = {
    "day": Period(timedelta(days=1), timedelta(minutes=5)),
    "week": Period(timedelta(days=7), timedelta(hours=1)),
    "month": Period(timedelta(days=30), timedelta(hours=4)),
}


def add_look(levels: Mapping[UUID, Level], *, now: datetime) -> None:
    """A point is the mean of its looks, so a sweep that is doubled or missed does not bend it."""
    current, outdated = Q(), Q()
    for period in PERIODS.values():
        current |= Q(step=period.step, start=period.start_of_step(now))
        outdated |= Q(step=period.step, start__lt=period.start_of_step(now) - period.length)
    with transaction.atomic():
        blank = [Reading(step=period.step, start=period.start_of_step(now)) for period in PERIODS.values()]
        Reading.objects.bulk_create(blank, ignore_conflicts=True)
        for reading in Reading.objects.filter(current).order_by("step").select_for_update():
            for project_id, level in levels.items():
                if any(level):
                    reading.sums[project_id.hex] = _sum([reading.sums.get(project_id.hex, ()), level])
            reading.looks += 1
            reading.save(update_fields=["looks", "sums"])
        Reading.objects.filter(outdated).delete()


def load_history(
    period: Period, project_ids: Iterable[UUID], *, now: datetime
) -> dict[datetime, Level | None]:
    """For each step in order, those projects together. None where no sweep ran."""
    history: dict[datetime, Level | None] = dict.fromkeys(period.starts(now))
    wanted = {project_id.hex for project_id in project_ids}
    readings = Reading.objects.filter(step=period.step, start__range=(min(history), max(history)))
    for start, looks, sums in readings.values_list("start", "looks", "sums"):
        total = _sum([level for project, level in sums.items() if project in wanted])
        history[start] = Level(*(amount / looks for amount in total))
    return history


def _sum(levels: Collection[Collection[float]]) -> list[float]:
    return [round(sum(amounts), 4) for amounts in zip_longest(*levels, fillvalue=0)]
