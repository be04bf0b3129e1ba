"""A project's queue: the replicas that wait for room."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from uuid import UUID

from django.db import connection, transaction

from dstackd.core.models import GlobalRole
from runs.decisions.demand import Asker
from runs.decisions.seats import Shape
from runs.models import Job

MAX_HEAD = 200  # Of each shape in one pass. It bounds the pass's transaction.

# Plain SQL, the same on both databases: the ORM takes longer to compile a filter on a window than to run it.
_HEAD = """
SELECT id, run_id, shape, demand, project_name, by_admin, run_fleet, wait_until, is_paused FROM (
    SELECT job.id, job.run_id, job.shape, job.demand, job.replica_num, job.wait_until,
        run.priority, run.triggered_at, run.fleet_id AS run_fleet,
        project.name AS project_name,
        owner.global_role = 'admin' AS by_admin,
        job.wait_until <= %(now)s AS is_last_chance,
        COALESCE(job.launch_after > %(now)s, FALSE) AS is_paused,
        ROW_NUMBER() OVER (
            PARTITION BY job.shape, run.fleet_id, owner.global_role, job.wait_until <= %(now)s,
                COALESCE(job.launch_after > %(now)s, FALSE)
            ORDER BY run.priority DESC, run.triggered_at, job.run_id, job.replica_num
        ) AS place
    FROM runs_job job
    JOIN runs_run run ON run.id = job.run_id
    JOIN core_user owner ON owner.id = run.user_id
    JOIN core_project project ON project.id = job.project_id
    WHERE job.status = 'submitted' AND job.project_id = %(project)s AND job.job_num = 0
        AND job.awaited_id IS NULL AND run.status IN ('submitted', 'provisioning', 'running')
) queue
WHERE place <= CASE WHEN is_last_chance THEN %(most)s ELSE %(enough)s END
ORDER BY priority DESC, triggered_at, run_id, replica_num
"""


@dataclass(frozen=True, eq=False)
class Entry:
    """A waiting replica, named by its master job."""

    job_id: UUID
    run_id: UUID
    shape: Shape
    demand: object
    wait_until: datetime
    is_paused: bool


def waiting_project_ids() -> list[UUID]:
    return list(Job.objects.waiting().values_list("project_id", flat=True).distinct())


def load_head(project_id: UUID, *, room: int, now: datetime) -> list[Entry]:
    """The front of the queue, in order: of each shape one more than can be placed, and those out of time."""
    parameters = {
        "project": project_id.hex,
        "now": connection.ops.adapt_datetimefield_value(now),
        "enough": min(room + 1, MAX_HEAD),
        "most": MAX_HEAD,
    }
    rows: Iterable[Any] = Job.objects.raw(_HEAD, parameters)
    return [
        Entry(
            row.id,
            row.run_id,
            (
                row.shape,
                Asker(row.project_name, bool(row.by_admin), row.run_fleet and UUID(str(row.run_fleet))),
            ),
            row.demand,
            row.wait_until,
            bool(row.is_paused),
        )
        for row in rows
    ]


def explain_waits(project_id: UUID, reasons: Mapping[Shape, str], *, now: datetime) -> None:
    """Tell every job of these shapes what it waits for. One whose launch has just failed says that."""
    shapes: defaultdict[tuple[str, Asker], list[str]] = defaultdict(list)
    for (shape, asker), why in reasons.items():
        shapes[why, asker].append(shape)
    for (why, asker), digests in shapes.items():
        role = GlobalRole.ADMIN if asker.may_use_local else GlobalRole.USER
        jobs = (
            Job.objects.waiting()
            .filter(project_id=project_id, shape__in=digests)
            .exclude(launch_after__gt=now)
        )
        jobs = jobs.filter(run__user__global_role=role, run__fleet=asker.fleet_id)
        # A row that is locked is about to stop waiting, and waiting for it could deadlock.
        untold = jobs.exclude(waits_for=why).select_for_update(no_key=True, skip_locked=True, of=["self"])
        with transaction.atomic():
            Job.objects.filter(id__in=untold.values("id")).update(waits_for=why)
