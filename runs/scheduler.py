"""One scheduling pass for a project: load a snapshot, decide in memory, write in bulk."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta
from uuid import UUID

from django.conf import settings
from pydantic import ValidationError

from backends.searches import keep_searching
from dstackd.core.changes import Changes, Conflict, atomic_changes
from dstackd.core.nudges import Task
from fleets.allocations import allocate
from fleets.capacity import load_capacity
from fleets.decisions.capacity import FleetCapacity
from runs.decisions.candidates import Supply, wishes_of
from runs.decisions.demand import Demand
from runs.decisions.placement import decide_placements
from runs.decisions.seats import SOON_WITHIN, Decision, Launching, NoRoom, Outlook, Placed, Waiting
from runs.launches import start_launches
from runs.models import Job
from runs.queue import MAX_HEAD, Entry, explain_waits, load_head
from runs.seating import UNREADABLE, Provisions, fail_replica, seat_replica
from runs.statuses import RUN_PROGRESS, JobReason
from runs.supply import load_supply

SEARCH_AWAITED_FOR = timedelta(seconds=30)  # Even by a replica that may not wait for room.
_UNREADABLE = NoRoom(UNREADABLE, Outlook.HOPELESS, JobReason.EXECUTOR_ERROR)

logger = logging.getLogger(__name__)


def schedule_project(project_id: UUID, *, now: datetime) -> None:
    fleets = load_capacity(project_id)
    head = load_head(project_id, room=_most_replicas(fleets), now=now)
    if not head:
        return
    queue = _readable(head)
    supply = load_supply(project_id, fleets, {it.shape: it.demand for it in queue}.values(), now=now)
    decisions = decide_placements(queue, supply)
    patience = SEARCH_AWAITED_FOR if _keep_searching(queue, decisions, supply, now) else timedelta()

    settled: dict[Entry, Decision] = {}
    waits = {}
    for entry in head:
        decision = decisions.get(entry.job_id, _UNREADABLE)
        if not isinstance(decision, NoRoom) or _must_fail(entry, decision, now, patience):
            settled[entry] = decision
        elif not entry.is_paused:
            waits[entry.shape] = decision.why
    if settled:
        _settle(project_id, settled, now)
    explain_waits(project_id, waits, now=now)


def _most_replicas(fleets: Sequence[FleetCapacity]) -> int:
    """That one pass could find room for."""
    growths = [fleet.growth for fleet in fleets if fleet.growth]
    if settings.AUTOCREATE_FLEETS or any(growth.room != 0 or growth.coming for growth in growths):
        return MAX_HEAD
    return sum(len(host.free_blocks) for fleet in fleets for host in fleet.hosts)


def _keep_searching(
    queue: Sequence[Waiting], decisions: Mapping[UUID, Decision], supply: Supply, now: datetime
) -> bool:
    """Have marketplaces searched for the replicas that no host has taken. Say whether answers are due."""
    if not (stalls := [stall for stall in supply.market.stalls if stall.asked_at is not None]):
        return False
    unplaced = {it.shape: it.demand for it in queue if not isinstance(decisions.get(it.job_id), Placed)}
    wishes = [wish for demand in unplaced.values() for wish in wishes_of(demand, supply.fleets)]
    return sum(keep_searching(stall, wishes, now=now) for stall in stalls) > 0


def _must_fail(entry: Entry, decision: NoRoom, now: datetime, patience: timedelta) -> bool:
    if decision.outlook in (Outlook.HOPELESS, Outlook.STARTING):
        return decision.outlook is Outlook.HOPELESS
    return entry.wait_until <= now - (SOON_WITHIN if decision.outlook is Outlook.SOON else patience)


def _readable(head: Sequence[Entry]) -> list[Waiting]:
    demands = {}
    for shape, entry in {entry.shape: entry for entry in head}.items():
        try:
            demands[shape] = Demand.model_validate(entry.demand)
        except ValidationError:
            logger.exception("The demand of job %s is unreadable", entry.job_id)
    return [
        Waiting(entry.job_id, entry.shape, demands[entry.shape], entry.is_paused, entry.run_id)
        for entry in head
        if entry.shape in demands
    ]


def _settle(project_id: UUID, decisions: Mapping[Entry, Decision], now: datetime) -> None:
    """Take replicas off the queue: onto their seats, to wait for new instances, or to their end."""
    by_master = _load_replicas(decisions)
    replicas = [(by_master[entry.job_id], decision) for entry, decision in decisions.items()]
    placed = [(jobs, decision) for jobs, decision in replicas if isinstance(decision, Placed)]
    launching = [(jobs, decision) for jobs, decision in replicas if isinstance(decision, Launching)]
    provisions = Provisions.load(project_id, [(jobs[0], decision) for jobs, decision in placed])
    with atomic_changes() as changes:
        # First, as fleets are locked before instances.
        all_hold = start_launches(changes, launching, now=now)
        seated = [seat_replica(changes, jobs, decision, provisions, now=now) for jobs, decision in placed]
        allocate(changes, [claim for claims in seated for claim in claims])
        # Then those who found no room deserve another pass.
        has_unused_seats = not (all_hold and all(seated))
        for jobs, decision in replicas:
            if isinstance(decision, NoRoom) and (
                decision.outlook is Outlook.HOPELESS or not has_unused_seats
            ):
                _fail(changes, jobs, decision, now)
        if has_unused_seats or len(decisions) >= MAX_HEAD:
            changes.nudge(Task.PROCESS_DOMAIN, project_id)


def _fail(changes: Changes, jobs: Sequence[Job], decision: NoRoom, now: datetime) -> None:
    master, why = jobs[0], decision.why
    if decision.outlook is Outlook.BUSY and master.wait_until == master.retry_window_from:
        why += ". Set `retry` to wait for room."
    elif master.launch_after is not None and master.launch_after > now:
        why += f". {master.waits_for}"
    fail_replica(changes, jobs, decision.reason, why, now=now)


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
