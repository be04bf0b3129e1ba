"""Stores what agents report of their workloads, a batch in one transaction."""

import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime, timedelta
from uuid import UUID

from django.db.models import QuerySet

from dstackd.core.bulk import update_rows
from dstackd.core.changes import Changes, atomic_changes
from dstackd.core.nudges import Task
from dstackd.core.prepared import prepared
from fleets.link.reports import Ended, Output, Pulling, Started, WorkloadReport
from fleets.models import Allocation, OutputChunk

OBSERVED_FIELDS = (
    "pulling_at",
    "started_at",
    "ports",
    "door",
    "output_size",
    "ending",
    "exit_status",
    "message",
)


def store_reports(reports: Sequence[tuple[UUID, WorkloadReport]], *, now: datetime) -> set[UUID]:
    """Store (instance id, report) pairs. Repeats are harmless, since two links may overlap for a moment.

    Return the instances whose output skipped some bytes: they must send it again from the stored offset.
    """
    out_of_step: set[UUID] = set()
    with atomic_changes() as changes:
        allocations = {it.id: it for it in _lock_unended({report.id for _, report in reports})}
        changed: defaultdict[Allocation, set[str]] = defaultdict(set)
        for position, (instance_id, report) in enumerate(reports):
            allocation = allocations.get(report.id)
            if allocation is None or allocation.instance_id != instance_id or allocation.ending:
                continue
            if isinstance(report, Output) and report.offset > allocation.output_size:
                out_of_step.add(instance_id)
            if instance_id not in out_of_step:
                # Readers may page by time, so no two chunks share one.
                for name, value in _observe(
                    changes, allocation, report, now + timedelta(microseconds=position)
                ):
                    setattr(allocation, name, value)
                    changed[allocation].add(name)
        update_rows(changed)
    return out_of_step


@prepared
def _lock_unended(ids: Collection[UUID]) -> QuerySet[Allocation]:
    unended = Allocation.objects.filter(id__in=ids, ending="").order_by("id").select_for_update(no_key=True)
    return unended.only("instance_id", "owner_id", *OBSERVED_FIELDS)


def _observe(
    changes: Changes, allocation: Allocation, report: WorkloadReport, now: datetime
) -> Iterator[tuple[str, object]]:
    """Yield the fields that the report changes."""
    has_started = isinstance(report, Started) or (isinstance(report, Ended) and report.started)
    if isinstance(report, Pulling) and allocation.pulling_at is None:
        yield "pulling_at", now
        changes.nudge(Task.PROCESS_RUN, allocation.owner_id)
    if isinstance(report, Started) and report.ports:
        yield "ports", report.ports
    if isinstance(report, Started) and report.door != allocation.door:
        yield "door", report.door
    if has_started and allocation.started_at is None:
        yield "started_at", now
        yield "encrypted_workload", ""  # It is never sent again, and each line of output would copy it.
        changes.nudge(Task.PROCESS_RUN, allocation.owner_id)
    if isinstance(report, Output) and (size := report.offset + report.size - allocation.output_size) > 0:
        compressed = report.payload if size == report.size else zlib.compress(report.data[-size:])
        offset = allocation.output_size
        changes.create(
            OutputChunk(
                allocation=allocation, offset=offset, size=size, compressed=compressed, received_at=now
            )
        )
        yield "output_size", offset + size
        changes.wake_followers(allocation.id)
    if isinstance(report, Ended):
        yield from {
            "ending": report.ending,
            "exit_status": report.exit_status,
            "message": report.message,
        }.items()
        changes.wake_followers(allocation.id)
        changes.nudge(Task.PROCESS_RUN, allocation.owner_id)
