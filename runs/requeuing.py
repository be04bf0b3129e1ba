"""Taking a task's room away without ending its run."""

from collections.abc import Collection, Mapping
from datetime import datetime
from itertools import groupby
from uuid import UUID

from dstackd.core.changes import Changes
from dstackd.core.nudges import Task
from runs.jobs import terminate_job
from runs.models import Job
from runs.statuses import JOB_PROGRESS, RUN_PROGRESS, JobReason


def requeue_runs(changes: Changes, whys: Mapping[UUID, str], *, now: datetime) -> Collection[UUID]:
    """Stop these runs' jobs, which then go back to their place in the queue. Return the runs that do."""
    jobs = Job.objects.filter(run__in=whys, run__status__in=RUN_PROGRESS, superseded=False)
    jobs = jobs.select_related("run", "allocation").defer("demand", "placement", "run__spec")
    requeued = []
    for run_id, of_run in groupby(jobs.order_by("run_id", "job_num"), lambda job: job.run_id):
        # One that has ended by itself keeps its own outcome.
        live = [
            job
            for job in of_run
            if job.status in JOB_PROGRESS and job.allocation and not job.allocation.ending
        ]
        for job in live:
            terminate_job(changes, job, JobReason.INTERRUPTED, whys[run_id])
            changes.update(job, is_requeued=True)
        if live:
            changes.update(live[0].run, due_at=now)
            changes.nudge(Task.PROCESS_RUN, run_id)
            requeued.append(run_id)
    return requeued
