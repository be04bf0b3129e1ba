"""What beat asks the database, in one query: whether the schedule was edited, and which sweeps are idle."""

from collections.abc import Sequence
from datetime import datetime
from functools import cache
from inspect import signature, unwrap
from typing import Any, NamedTuple

from django.db.models import Case, Exists, QuerySet, When
from django.db.models.functions import Greatest, Now
from django.utils import timezone
from django_celery_beat.models import PeriodicTasks

from dstackd.celery import app
from dstackd.core.loops import FINDERS_BY_SWEEP, Finder
from dstackd.core.prepared import prepared


class Look(NamedTuple):
    edited_at: datetime | None = None
    idle_sweeps: frozenset[str] = frozenset()  # Those that would find nothing.


def take_look() -> Look:
    if not (rows := _look(timezone.now())):
        return Look()
    edited_at, *have_work = rows[0]
    idle = (sweep for sweep, has_work in zip(finders_by_sweep(), have_work, strict=True) if not has_work)
    return Look(edited_at, frozenset(idle))


@cache
def finders_by_sweep() -> dict[str, Sequence[Finder]]:
    app.loader.import_default_modules()
    return FINDERS_BY_SWEEP


@prepared
def _look(now: datetime) -> QuerySet[Any, Any]:
    latest = Greatest(now, Now())  # So that a beat whose clock is behind holds no work back.
    have_work = (
        Case(*(When(Exists(_rows(finder, latest)), then=True) for finder in finders), default=False)
        for finders in finders_by_sweep().values()
    )
    rows: QuerySet[Any, Any] = PeriodicTasks.objects.values_list("last_update", *have_work)
    return rows


def _rows(finder: Finder, now: Greatest) -> QuerySet[Any]:
    build = unwrap(finder)
    rows: QuerySet[Any] = build(now) if signature(build).parameters else build()
    return rows
