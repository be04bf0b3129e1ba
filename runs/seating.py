"""From a decision on where a replica goes to its jobs' claims."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

from dstackd.core.changes import Changes
from dstackd.core.errors import Refused
from dstackd.core.nudges import Task
from fleets.agent.protocol import Workload
from fleets.allocations import Claim
from runs.decisions.seats import Placed, Seat
from runs.jobs import terminate_job
from runs.models import Job
from runs.placements import describe_placement
from runs.statuses import JobReason, JobStatus, RunStatus
from runs.workload_code import CodeSupplies, load_code_supplies
from runs.workloads import build_workload, load_secrets, texts_with_secrets

UNREADABLE = "The server cannot read this job. Its log says why."

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Provisions:
    """What workloads are built from, loaded for many replicas at once."""

    secrets: Mapping[str, str]
    code: CodeSupplies

    @classmethod
    def load(cls, project_id: UUID, placed: Sequence[tuple[Job, Placed]]) -> "Provisions":
        """Takes each replica's master."""
        texts = {text for job, it in placed for text in (*texts_with_secrets(job), *it.fleet.env.values())}
        masters = [master for master, _ in placed]
        return cls(load_secrets(project_id, texts), load_code_supplies(project_id, masters))


def seat_replica(
    changes: Changes, jobs: Sequence[Job], placed: Placed, provisions: Provisions, *, now: datetime
) -> list[Claim]:
    """Return the claims to allocate, or none if the jobs have failed instead."""
    run = jobs[0].run
    workloads = []
    with failing_if_unbuilt(changes, jobs, now=now):
        workloads = [build_workload(job, placed, provisions.secrets, provisions.code) for job in jobs]
    if not workloads:
        return []
    claims = []
    for job, seat, workload in zip(jobs, placed.seats, workloads, strict=True):
        starts_late = job.job_spec.starts_late and len(jobs) > 1
        volume_ids = [volume.id for volume in placed.volumes_of(job.job_num)]
        claims.append(
            Claim(job, run.id, seat.host, seat.blocks, workload, starts_late, volume_ids, seat.port)
        )
        note_seat(changes, job, seat, workload, now=now)
        changes.update(job, allocation_id=job.id, awaited_id=None)
    changes.update(run, fleet_id=placed.fleet.id, processed_at=now)
    if run.status == RunStatus.SUBMITTED:
        changes.transition(run, RunStatus.PROVISIONING)
    return claims


def note_seat(changes: Changes, job: Job, seat: Seat, workload: Workload | None, *, now: datetime) -> None:
    """From now on the job costs money."""
    placement = describe_placement(seat, workload)
    changes.update(job, placement=placement, price=seat.price, on_spot=seat.host.offer.spot)
    changes.update(job, gpu_count=len(seat.gpus), gpu_name=seat.host.gpu_name)
    if job.status == JobStatus.SUBMITTED:
        changes.transition(job, JobStatus.PROVISIONING, why=f"on {seat.host.name}", placed_at=now)


@contextmanager
def failing_if_unbuilt(changes: Changes, jobs: Sequence[Job], *, now: datetime) -> Iterator[None]:
    """One job that cannot be built must not hold up the queue behind it."""
    try:
        yield
    except Refused as error:
        fail_replica(changes, jobs, JobReason.EXECUTOR_ERROR, str(error), now=now)
    except Exception:
        logger.exception("The workload of job %s cannot be built", jobs[0].id)
        fail_replica(changes, jobs, JobReason.EXECUTOR_ERROR, UNREADABLE, now=now)


def fail_replica(
    changes: Changes, jobs: Sequence[Job], reason: JobReason, message: str, *, now: datetime
) -> None:
    for job in jobs:
        terminate_job(changes, job, reason, message)
    changes.update(jobs[0].run, due_at=now)
    changes.nudge(Task.PROCESS_RUN, jobs[0].run_id)
