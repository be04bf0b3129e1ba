"""The tallies of all processes, added up in the database, where they outlast processes and Redis."""

import json
from collections import defaultdict
from datetime import UTC, datetime, timedelta

from django.db import connection
from django.db.models import Exists, OuterRef

from dstackd.core.tallies import IDLE_SWEEPS, SUM, TASK_TIMES, unstored_amounts
from dstackd.monitoring.models import Tally
from dstackd.monitoring.run_steps import tally_steps

UNUSED_SERIES_KEPT_FOR = timedelta(days=30)
_BATCH_SIZE = 1000

# One statement and no transaction, so that a process that freezes holds no row that the others need.
_ADD = """
INSERT INTO monitoring_tally AS tally (metric, labels, part, value, added_at) VALUES {rows}
ON CONFLICT (metric, labels, part) DO UPDATE SET
    value = tally.value + excluded.value,
    added_at = CASE WHEN excluded.added_at > tally.added_at THEN excluded.added_at ELSE tally.added_at END
"""

Parts = dict[str, float]
Series = dict[tuple[str, ...], Parts]


def store_tallies() -> None:
    """Add what this process has recorded. If that fails, it is kept for the next call."""
    tally_steps()
    with unstored_amounts() as amounts:
        while batch := sorted(amounts)[:_BATCH_SIZE]:  # One order, so that two processes cannot deadlock.
            values: list[str | float | None] = []
            for cell in batch:
                moment = datetime.fromtimestamp(amounts[cell].added_at, UTC)
                values += [cell.metric, json.dumps(cell.labels), cell.part, amounts[cell].value]
                values.append(connection.ops.adapt_datetimefield_value(moment))
            with connection.cursor() as cursor:
                cursor.execute(_ADD.format(rows=", ".join(["(%s, %s, %s, %s, %s)"] * len(batch))), values)
            for cell in batch:
                del amounts[cell]


def read_totals() -> defaultdict[str, Series]:
    totals: defaultdict[str, Series] = defaultdict(dict)
    for metric, labels, part, value in Tally.objects.values_list("metric", "labels", "part", "value"):
        totals[metric].setdefault(tuple(json.loads(labels)), {})[part] = value
    return totals


def read_last_endings() -> dict[tuple[str, ...], datetime]:
    """When each (task, outcome) last happened. A sweep that beat found no work for has ended well."""
    rows = Tally.objects.filter(metric__in=[TASK_TIMES.name, IDLE_SWEEPS.name], part=SUM).order_by("added_at")
    return {
        (*json.loads(labels), *(["ok"] if metric == IDLE_SWEEPS.name else [])): moment
        for metric, labels, moment in rows.values_list("metric", "labels", "added_at")
    }


def prune_tallies(*, now: datetime) -> None:
    """A series goes whole or not at all: without one of its buckets, a histogram would seem to fall."""
    old = Tally.objects.filter(added_at__lt=now - UNUSED_SERIES_KEPT_FOR)
    in_use = Tally.objects.filter(
        metric=OuterRef("metric"), labels=OuterRef("labels"), added_at__gte=now - UNUSED_SERIES_KEPT_FOR
    )
    old.exclude(Exists(in_use)).delete()
