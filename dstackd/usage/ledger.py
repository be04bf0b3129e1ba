"""Adds each moment to the ledger exactly once: the mark and all that it counts change together."""

from collections.abc import Mapping
from datetime import datetime, timedelta

from django.db import transaction

from dstackd.core.models import Allowance
from dstackd.usage.assets import first_cost_at, survey_assets
from dstackd.usage.consumption import add_consumption
from dstackd.usage.metering import Amounts, Key, Kind, Span, decide_entries, next_midnight
from dstackd.usage.models import Entry, Mark
from dstackd.usage.spending import count_spending

SETTLING_TIME = timedelta(minutes=1)  # A loop takes the time first, and commits what it did with it later.


def catch_up(*, now: datetime) -> None:
    """Record everything since the mark, a day at a time. Safe to call late, twice or side by side."""
    until = now - SETTLING_TIME
    mark = Mark.objects.first() or _first_mark(until)
    while mark.recorded_until < until:
        window = Span(mark.recorded_until, min(next_midnight(mark.recorded_until), until))
        survey = survey_assets(window, mark.unbilled_ids)
        entries = decide_entries(survey.assets)
        mark = Mark(recorded_until=window.end, unbilled_ids=survey.unbilled_ids)
        with transaction.atomic():
            unmoved = Mark.objects.filter(recorded_until=window.start)
            if not unmoved.update(recorded_until=mark.recorded_until, unbilled_ids=mark.unbilled_ids):
                return  # Another sweep has recorded this time, and goes on from there.
            _add(entries)
            add_consumption(survey.assets, until=window.end)
            count_spending(list(Allowance.objects.budgeted()), until=window.end)


def recorded_until() -> datetime | None:
    return Mark.objects.values_list("recorded_until", flat=True).first()


def hold_mark() -> datetime | None:
    """As `recorded_until`, and no sweep adds to the ledger before this transaction ends."""
    return Mark.objects.select_for_update().values_list("recorded_until", flat=True).first()


def _first_mark(until: datetime) -> Mark:
    return Mark.objects.get_or_create(
        id=1, defaults={"recorded_until": min(first_cost_at() or until, until)}
    )[0]


def _add(entries: Mapping[Key, Amounts]) -> None:
    stored = {
        Key(row.day, row.project_id, row.user_id, Kind(row.kind), row.gpu): row
        for row in Entry.objects.filter(day__in={key.day for key in entries})
    }
    rows = []
    for key, amounts in entries.items():
        row = stored.get(key) or Entry(**key._asdict())
        for name, amount in amounts._asdict().items():
            setattr(row, name, getattr(row, name) + amount)
        rows.append(row)
    # One plain statement, where `bulk_update` would build a CASE for each row and column.
    Entry.objects.bulk_create(
        rows, update_conflicts=True, unique_fields=["id"], update_fields=Amounts._fields
    )
