"""One scheduling pass for a project: load a snapshot, decide in memory, write in bulk."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from uuid import UUID

from pydantic import ValidationError

from dstackd.core.changes import Changes, Conflict, atomic_changes
from dstackd.core.errors import Refused
from dstackd.core.nudges import Task
from fleets.allocations import Claim, allocate, load_capacity
from runs.code import CodeSupplies, load_code_supplies
from runs.decisions.demand import Demand
from runs.decisions.placement import NoRoom, Placed, Waiting, decide_placements
from runs.jobs import terminate_job
from runs.models import Job
from runs.placements import describe_placement
from runs.queue import MAX_HEAD, Entry, explain_waits, load_head
from runs.statuses import RUN_PROGRESS, JobReason, JobStatus, RunStatus
from runs.workloads import build_workload, load_secrets

UNREADABLE = "The server cannot read this job. Its log says why."

logger = logging.getLogger(__name__)


def schedule_project(project_id: UUID, *, now: datetime) -> None:
    fleets = load_capacity(project_id)
    free_blocks = sum(len(host.free_blocks) for fleet in fleets for host in fleet.hosts)
    head = load_head(project_id, free_blocks=free_blocks, now=now)
    decisions = decide_placements(_readable(head), fleets)

    settled: dict[Entry, Placed | NoRoom | None] = {}
    waits = {}
    for entry in head:
        decision = decisions.get(entry.job_id)
        if isinstance(decision, NoRoom) and not entry.is_last_chance:
            waits[entry.shape] = decision.why
        else:
            settled[entry] = decision
    if settled:
        _settle(project_id, settled, now)
    explain_waits(project_id, waits)


def _readable(head: Sequence[Entry]) -> list[Waiting]:
    demands = {}
    for shape, entry in {entry.shape: entry for entry in head}.items():
        try:
            demands[shape] = Demand.model_validate(entry.demand)
        except ValidationError:
            logger.exception("The demand of job %s is unreadable", entry.job_id)
    return [
        Waiting(entry.job_id, entry.shape, demands[entry.shape]) for entry in head if entry.shape in demands
    ]


def _settle(project_id: UUID, decisions: Mapping[Entry, Placed | NoRoom | None], now: datetime) -> None:
    """Take replicas off the queue: onto their seats, or to their end."""
    replicas = _load_replicas(decisions)
    # Searched as text, since parsing a spec may fail, and that must fail only its own job.
    texts = [str(jobs[0].spec) for jobs in replicas.values()]
    texts += {str(placed.fleet.env) for placed in decisions.values() if isinstance(placed, Placed)}
    secrets = load_secrets(project_id, texts)
    supplies = load_code_supplies(project_id, [jobs[0] for jobs in replicas.values()])
    with atomic_changes() as changes:
        seated = [
            _seat(changes, replicas[entry.job_id], decision, secrets, supplies, now)
            for entry, decision in decisions.items()
            if isinstance(decision, Placed)
        ]
        allocate(changes, [claim for claims in seated for claim in claims])
        has_unused_seats = not all(seated)  # Then those who found no room deserve another pass.
        for entry, decision in decisions.items():
            if decision is None:
                _fail(changes, replicas[entry.job_id], JobReason.EXECUTOR_ERROR, UNREADABLE, now)
            elif isinstance(decision, NoRoom) and not has_unused_seats:
                jobs = replicas[entry.job_id]
                never_queued = jobs[0].wait_until == jobs[0].retry_window_from
                hint = ". Set `retry` to wait for room." if decision.is_worth_waiting and never_queued else ""
                _fail(changes, jobs, JobReason.NO_CAPACITY, decision.why + hint, now)
        if has_unused_seats or len(decisions) >= MAX_HEAD:
            changes.nudge(Task.PROCESS_DOMAIN, project_id)


def _load_replicas(entries: Collection[Entry]) -> dict[UUID, list[Job]]:
    """Each replica's jobs, by its master's id."""
    waiting = Job.objects.waiting().filter(
        run__in=[entry.run_id for entry in entries], run__status__in=RUN_PROGRESS
    )
    by_replica: defaultdict[tuple[UUID, int], list[Job]] = defaultdict(list)
    for job in waiting.select_related("run").defer("demand", "run__spec").order_by("job_num"):
        by_replica[job.run_id, job.replica_num].append(job)
    replicas = {jobs[0].id: jobs for jobs in by_replica.values()}
    for entry in entries:
        if entry.job_id not in replicas:
            raise Conflict(f"job {entry.job_id} left the queue")
    return replicas


def _seat(
    changes: Changes,
    jobs: Sequence[Job],
    placed: Placed,
    secrets: Mapping[str, str],
    supplies: CodeSupplies,
    now: datetime,
) -> list[Claim]:
    run = jobs[0].run
    try:
        workloads = [build_workload(job, placed, secrets, supplies) for job in jobs]
    except Exception as error:  # One job that cannot be built must not hold up the queue behind it.
        if not isinstance(error, Refused):
            logger.exception("The workload of job %s cannot be built", jobs[0].id)
        _fail(
            changes,
            jobs,
            JobReason.EXECUTOR_ERROR,
            str(error) if isinstance(error, Refused) else UNREADABLE,
            now,
        )
        return []
    claims = []
    for job, seat, workload in zip(jobs, placed.seats, workloads, strict=True):
        is_held = job.job_spec.starts_late and len(jobs) > 1
        claims.append(Claim(job, run.id, seat.host, seat.blocks, workload, is_held))
        fields = {
            "placement": describe_placement(seat, workload),
            "price": seat.price,
            "on_spot": seat.host.offer.spot,
            "placed_at": now,
        }
        changes.transition(
            job, JobStatus.PROVISIONING, why=f"on {seat.host.name}", allocation_id=job.id, **fields
        )
    changes.update(run, fleet_id=placed.fleet.id, processed_at=now)
    if run.status == RunStatus.SUBMITTED:
        changes.transition(run, RunStatus.PROVISIONING)
    return claims


def _fail(changes: Changes, jobs: Sequence[Job], reason: JobReason, message: str, now: datetime) -> None:
    for job in jobs:
        terminate_job(changes, job, reason, message)
    changes.update(jobs[0].run, due_at=now)
    changes.nudge(Task.PROCESS_RUN, jobs[0].run_id)
