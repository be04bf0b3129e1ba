"""Where a waiting job is filed, so that a pass finds the front of a long queue without reading the rest.

This only narrows what is read. The order itself comes from the runs.
"""

from collections.abc import Collection, Iterable
from datetime import UTC, datetime, timedelta
from hashlib import blake2b
from uuid import UUID

from django.db import connection

from dstackd.core.column_texts import joined_sql
from runs.models import Job, Run
from runs.specs.base import MAX_PRIORITY

UNFILED = 0  # In place of a turn: every pass reads the job, as it may fit where its lane does not.
MAX_STRAYS = (
    2000  # Of those out of time, and of those not told what they wait for. The rest have later passes.
)
IS_QUEUED = """
    job.job_num = 0 AND job.awaited_id IS NULL AND run.status IN ('submitted', 'provisioning', 'running')
"""

# It hops from lane to lane in the index. Then come those who matter wherever they stand.
# A join with the lanes would do, but PostgreSQL misjudges its size, and reads every job.
# It also underestimates how many jobs may still wait. The COALESCE keeps it off the index of `wait_until`.
_FRONT = f"""
WITH RECURSIVE lanes (project_id, lane) AS (
    SELECT id, (SELECT MIN(lane) FROM runs_job WHERE status = 'submitted' AND project_id = project.id)
    FROM core_project project WHERE id IN ({{projects}})
    UNION ALL
    SELECT project_id, (
        SELECT MIN(job.lane) FROM runs_job job
        WHERE job.status = 'submitted' AND job.project_id = lanes.project_id AND job.lane > lanes.lane
    ) FROM lanes WHERE lane IS NOT NULL
)
SELECT (SELECT {{joined_ids}} FROM (
    SELECT job.id FROM runs_job job JOIN runs_run run ON run.id = job.run_id
    WHERE job.status = 'submitted' AND job.project_id = lanes.project_id AND job.lane = lanes.lane
        AND turn > {UNFILED} AND NOT is_reserving AND COALESCE(wait_until, NULL) > %(now)s AND {IS_QUEUED}
    ORDER BY turn, run_id LIMIT %(depth)s
) front) FROM lanes WHERE lane IS NOT NULL
UNION ALL
SELECT (
    SELECT {{joined_ids}} FROM runs_job job
    WHERE status = 'submitted' AND job.project_id = lanes.project_id AND job.lane = lanes.lane
        AND turn = {UNFILED} AND awaited_id IS NULL
) FROM lanes WHERE lane IS NOT NULL
UNION ALL
SELECT {{joined_ids}} FROM (
    SELECT id FROM runs_job
    WHERE status = 'submitted' AND project_id IN ({{projects}}) AND wait_until <= %(now)s
        AND job_num = 0 AND awaited_id IS NULL
    ORDER BY turn LIMIT {MAX_STRAYS}
) out_of_time
UNION ALL
SELECT {{joined_ids}} FROM (
    SELECT id FROM runs_job
    WHERE status = 'submitted' AND project_id IN ({{projects}}) AND (is_reserving OR waits_for = '')
    ORDER BY is_reserving DESC, turn LIMIT {MAX_STRAYS}
) reserving_or_untold
"""
_EPOCH = datetime.fromtimestamp(0, UTC)
_PRIORITY_STEP = 2**56  # More microseconds than 2,000 years have.


def lane_of(job: Job, run: Run) -> str:
    traits = (run.user_id, job.shape, job.time_limit, job.is_preemptible)
    return blake2b(repr(traits).encode(), digest_size=16).hexdigest()


def turn_of(run: Run) -> int:
    """The lowest is the first of its lane."""
    if run.is_service:  # Its replicas are bound to the fleet that the first one gets.
        return UNFILED
    microseconds = (run.triggered_at - _EPOCH) // timedelta(microseconds=1)
    return (MAX_PRIORITY - run.priority) * _PRIORITY_STEP + microseconds


def front_job_ids(project_ids: Collection[UUID], *, depth: int, now: datetime) -> set[UUID]:
    """All that may be among the first `depth` of their kind, and some more."""
    sql = _FRONT.format(projects=as_literals(project_ids), joined_ids=joined_sql("id", connection.vendor))
    with connection.cursor() as cursor:
        cursor.execute(sql, {"now": connection.ops.adapt_datetimefield_value(now), "depth": depth})
        return {UUID(job_id) for (joined,) in cursor.fetchall() for job_id in (joined or "").split()}


def as_literals(ids: Iterable[UUID]) -> str:
    """SQLite takes only so many parameters."""
    return ", ".join(f"'{it.hex}'" for it in ids)
