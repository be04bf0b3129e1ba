"""A domain's queue: the replicas that wait for room."""

import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

from django.db import connection
from django.db.models import OuterRef, QuerySet, Subquery
from django.utils import timezone
from pydantic import ValidationError

from dstackd.core.models import Project
from dstackd.core.prepared import prepared
from runs.decisions.advice import expected_start
from runs.decisions.demand import Asker, Demand
from runs.decisions.seats import Shape, Waiting
from runs.decisions.standing import Owner, Rank
from runs.lanes import IS_QUEUED, as_literals, front_job_ids
from runs.models import Job
from runs.models.runs import JobQuerySet
from runs.statuses import JobStatus

MAX_HEAD = 200  # Of each lane in one pass. It bounds the pass's transaction.

# Plain SQL, the same on both databases: the ORM takes longer to compile a filter on a window than to run it.
# Those who reserve do not count towards the head, so that one more can make room in each pass.
_HEAD = f"""
SELECT job.id, job.run_id, job.project_id, job.shape, job.wait_until, job.waits_for, job.time_limit,
    job.is_preemptible, job.is_reserving, CASE WHEN place = 1 THEN job.demand END AS demand,
    run_name, run_user, run_fleet, priority, is_paused, place, place < lane_size AS has_followers, untold,
    project.name AS project_name, owner.global_role = 'admin' AS by_admin
FROM (
    SELECT job.id, run.name AS run_name, run.user_id AS run_user, run.fleet_id AS run_fleet,
        run.priority, run.triggered_at, job.is_reserving,
        job.wait_until <= %(now)s AS is_last_chance,
        COALESCE(job.launch_after > %(now)s, FALSE) AS is_paused,
        ROW_NUMBER() OVER alike AS place,
        COUNT(*) OVER alike AS lane_size,
        SUM(CASE WHEN job.is_reserving THEN 1 ELSE 0 END) OVER alike AS reserving,
        SUM(CASE WHEN job.waits_for = '' THEN 1 ELSE 0 END) OVER alike AS untold
    FROM runs_job job
    JOIN runs_run run ON run.id = job.run_id
    WHERE job.id IN ({{jobs}}) AND job.status = 'submitted' AND {IS_QUEUED}
    WINDOW alike AS (
        PARTITION BY run.user_id, job.project_id, job.shape, run.fleet_id, job.time_limit, job.is_preemptible,
            job.wait_until <= %(now)s, COALESCE(job.launch_after > %(now)s, FALSE)
        ORDER BY run.priority DESC, job.is_reserving DESC, run.triggered_at, job.run_id, job.replica_num
        ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING
    )
) queue
JOIN runs_job job ON job.id = queue.id
JOIN core_user owner ON owner.id = run_user
JOIN core_project project ON project.id = job.project_id
WHERE queue.is_reserving OR place <= CASE WHEN is_last_chance THEN {MAX_HEAD} ELSE %(depth)s + reserving END
ORDER BY priority DESC, triggered_at, job.run_id, job.replica_num
"""
_PLACES = f"""
SELECT id, place, size FROM (
    SELECT job.id, ROW_NUMBER() OVER queue AS place, COUNT(*) OVER queue AS size
    FROM runs_job job
    JOIN runs_run run ON run.id = job.run_id
    WHERE job.status = 'submitted' AND job.project_id IN ({{projects}}) AND {IS_QUEUED}
    WINDOW queue AS (
        PARTITION BY job.project_id
        ORDER BY run.priority DESC, job.is_preemptible, job.is_reserving DESC, run.triggered_at, job.run_id,
            job.replica_num
        ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING
    )
) places
WHERE id IN ({{jobs}}) AND size > 1
"""

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False, slots=True)
class Entry:
    """A waiting replica, named by its master job. Those of one lane are alike but for priority and age."""

    job_id: UUID
    run_id: UUID
    run_name: str
    owner: Owner
    rank: Rank
    shape: Shape
    demand: object  # Only the first of each lane has it.
    time_limit: timedelta | None
    wait_until: datetime
    is_paused: bool
    is_reserving: bool
    waits_for: str
    place: int  # In its lane.
    has_followers: bool
    lane_has_untold: bool


@prepared
def waiting_project_ids() -> QuerySet[Project, UUID]:
    first = _first_of(Job.objects.filter(project=OuterRef("id")))
    return Project.objects.filter(id=Subquery(first)).values_list("id", flat=True)


def has_waiting_jobs(project_ids: Collection[UUID]) -> bool:
    return bool(_first_waiting(project_ids))


@prepared
def _first_waiting(project_ids: Collection[UUID]) -> QuerySet[Job, UUID]:
    return _first_of(Job.objects.filter(project__in=project_ids))


def _first_of(jobs: JobQuerySet) -> QuerySet[Job, UUID]:
    """In the order of an index. With none, PostgreSQL would hope for a match early in the table."""
    return jobs.waiting().order_by("project_id", "wait_until").values_list("project_id", flat=True)[:1]


def load_head(*project_ids: UUID, room: int, now: datetime) -> list[Entry]:
    """The front of the queue, in order: of each lane one more than can be placed, and those out of time."""
    depth = min(room + 1, MAX_HEAD)
    if not (job_ids := front_job_ids(project_ids, depth=depth + 1, now=now)):  # One more tells of a tail.
        return []
    values = {"now": connection.ops.adapt_datetimefield_value(now), "depth": depth}
    rows: Iterable[Any] = Job.objects.raw(_HEAD.format(jobs=as_literals(job_ids)), values)
    return [
        Entry(
            job_id=row.id,
            run_id=row.run_id,
            run_name=row.run_name,
            owner=Owner(row.project_id, _as_id(row.run_user)),
            rank=Rank(row.priority, is_firm=not row.is_preemptible),
            shape=(row.shape, Asker(row.project_name, bool(row.by_admin), _as_id(row.run_fleet))),
            demand=row.demand,
            time_limit=row.time_limit,
            wait_until=row.wait_until,
            is_paused=bool(row.is_paused),
            is_reserving=row.is_reserving,
            waits_for=row.waits_for,
            place=row.place,
            has_followers=bool(row.has_followers),
            lane_has_untold=row.untold > 0,
        )
        for row in rows
    ]


def as_queue(head: Sequence[Entry], *, now: datetime) -> list[Waiting]:
    """Without those whose demand is unreadable."""
    demands = {}
    for digest, entry in {entry.shape[0]: entry for entry in head if entry.place == 1}.items():
        try:
            demands[digest] = Demand.model_validate(entry.demand)
        except ValidationError:
            logger.exception("The demand of job %s is unreadable", entry.job_id)
    return [
        Waiting(
            job_id=it.job_id,
            shape=it.shape,
            demand=demands[it.shape[0]],
            is_paused=it.is_paused,
            run_id=it.run_id,
            name=it.run_name,
            owner=it.owner,
            rank=it.rank,
            time_limit=it.time_limit,
            may_wait=it.wait_until > now,
            is_reserving=it.is_reserving,
        )
        for it in head
        if it.shape[0] in demands
    ]


def show_places(jobs: Iterable[Job]) -> None:
    """Add its estimate and place to what each replica waits for, in memory: each start changes all places."""
    masters = (it for it in jobs if it.status == JobStatus.SUBMITTED and it.job_num == 0)
    waiting = {it.id: it for it in masters if it.waits_for and not it.awaited_id}
    if not waiting:
        return
    for job in waiting.values():  # One that reserves has been told more exactly.
        if job.expected_at and job.expected_at > timezone.now() and not job.is_reserving:
            job.waits_for += f". {expected_start(job.expected_at)}"
    project_ids = {job.project_id for job in waiting.values()}
    sql = _PLACES.format(projects=as_literals(project_ids), jobs=as_literals(waiting))
    rows: Iterable[Any] = Job.objects.raw(sql)
    for row in rows:
        waiting[row.id].waits_for += f" (place {row.place} of {row.size} in the queue)"


def _as_id(value: UUID | str | None) -> UUID | None:
    """SQLite has none of its own."""
    return UUID(value) if isinstance(value, str) else value
