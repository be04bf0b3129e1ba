"""The run loop's part in a drain of tasks and dev environments. A service's own pass moves its replicas."""

from collections.abc import Sequence
from datetime import datetime

from django.db.models import Q

from dstackd.core.changes import Changes
from fleets.statuses import Drain
from runs.decisions.drains import Fate, decide_fate
from runs.models import Job
from runs.requeuing import requeue_runs
from runs.statuses import JOB_PROGRESS

# Allocations that the sweep must bring to `follow_drain`, should the nudge be lost.
TO_REQUEUE = Q(job__status__in=JOB_PROGRESS) & (
    Q(drain=Drain.ALL) | Q(drain=Drain.MOVABLE, job__is_preemptible=True)
)


def fate_of(job: Job, drain: Drain) -> Fate:
    assert job.allocation is not None
    is_ending = job.status not in JOB_PROGRESS or bool(job.allocation.ending)
    return decide_fate(
        drain, is_service=job.run.is_service, is_preemptible=job.is_preemptible, is_ending=is_ending
    )


def follow_drain(changes: Changes, jobs: Sequence[Job], *, now: datetime) -> bool:
    """Say whether the run of these jobs has just been sent back to the queue. They are then out of date."""
    for job in jobs:
        allocation = job.allocation
        if allocation and allocation.drain and fate_of(job, Drain(allocation.drain)) is Fate.REQUEUE:
            why = f"Instance '{allocation.instance}' is drained: {allocation.instance.cordon_reason}"
            return bool(requeue_runs(changes, {job.run_id: why}, now=now))
    return False
