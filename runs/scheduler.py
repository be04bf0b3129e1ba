"""One scheduling pass for a domain: load a snapshot, decide in memory, write in bulk."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from uuid import UUID

from django.conf import settings
from django.db.models import QuerySet

from backends.searches import keep_searching
from dstackd.core.changes import Changes, Conflict, atomic_changes
from dstackd.core.nudges import Task
from dstackd.core.prepared import prepared
from fleets.allocations import allocate
from fleets.capacity import load_capacities
from fleets.decisions.capacity import FleetCapacity
from runs.decisions.candidates import Supply, wishes_of
from runs.decisions.rounds import by_project, decide_round
from runs.decisions.seats import SOON_WITHIN, Decision, Launching, NoRoom, Outlook, Placed, Waiting
from runs.decisions.standing import Limits, Owner, Standing
from runs.decisions.undisputed import decide_undisputed
from runs.launches import start_launches
from runs.models import Job
from runs.queue import MAX_HEAD, Entry, as_queue, has_waiting_jobs, load_head
from runs.requeuing import requeue_runs
from runs.seating import UNREADABLE, Provisions, fail_replica, seat_replica
from runs.standing import load_limits, load_standing
from runs.statuses import RUN_PROGRESS, JobReason
from runs.supply import load_supplies
from runs.waits import explain_waits

SEARCH_AWAITED_FOR = timedelta(seconds=30)  # Even by a replica that may not wait for room.
_UNREADABLE = NoRoom(UNREADABLE, Outlook.HOPELESS, JobReason.EXECUTOR_ERROR)


def schedule_domain(project_ids: Sequence[UUID], *, now: datetime) -> None:
    if not has_waiting_jobs(project_ids):
        return
    fleets = load_capacities(project_ids)
    room = max(map(_most_replicas, fleets.values()))
    head = load_head(*project_ids, room=room, now=now)
    if not head:
        return
    queue = as_queue(head, now=now)
    supplies = load_supplies(queue, fleets, now=now)
    limits = load_limits(project_ids, now=now)
    has_policy = bool(limits) or len(project_ids) > 1
    decisions = None if has_policy or len(queue) > room else _decide_alone(queue, supplies, now)
    if decisions is None:
        if room and not has_policy:
            seated_ids = _seat_undisputed(project_ids[0], head, queue, supplies[project_ids[0]], now)
            head = [it for it in head if it.job_id not in seated_ids]
            queue = [it for it in queue if it.job_id not in seated_ids]
        decisions = _decide_among_tenants(project_ids, queue, supplies, limits, now)
    searching = {
        it for it, own in by_project(queue).items() if _keep_searching(own, decisions, supplies[it], now)
    }

    settled: dict[Entry, Decision] = {}
    waits: dict[Entry, NoRoom] = {}
    for entry in head:
        decision = decisions.get(entry.job_id, _UNREADABLE)
        patience = SEARCH_AWAITED_FOR if entry.owner.project_id in searching else timedelta()
        if not isinstance(decision, NoRoom) or _must_fail(entry, decision, now, patience):
            settled[entry] = decision
        else:
            waits[entry] = decision
    if settled or any(refusal.victims for refusal in waits.values()):
        _settle(project_ids[0], settled, waits, now)
    explain_waits(waits, now=now)


def _seat_undisputed(
    project_id: UUID, head: Sequence[Entry], queue: Sequence[Waiting], supply: Supply, now: datetime
) -> Collection[UUID]:
    """So that a run for a fleet with room is not held up by the queue for a full one."""
    if len(supply.fleets) < 2 or not (placed := decide_undisputed(queue, supply)):
        return ()
    _settle(project_id, {it: placed[it.job_id] for it in head if it.job_id in placed}, {}, now)
    return placed.keys()


def _decide_alone(
    queue: Sequence[Waiting], supplies: Mapping[UUID, Supply], now: datetime
) -> dict[UUID, Decision] | None:
    """With no policy and room for all, it does not matter who holds the rest. None: some have no room."""
    decisions = decide_round(queue, supplies, Standing(now))
    is_full = any(isinstance(it, NoRoom) and it.outlook is Outlook.BUSY for it in decisions.values())
    return None if is_full else decisions


def _decide_among_tenants(
    project_ids: Sequence[UUID],
    queue: Sequence[Waiting],
    supplies: Mapping[UUID, Supply],
    limits: Mapping[Owner, Limits],
    now: datetime,
) -> dict[UUID, Decision]:
    standing = load_standing(project_ids, limits, now=now)
    # Else a run would preempt again, or fail, as its victim has just gone.
    if _have_left(supplies, standing):
        fleets = load_capacities(project_ids)
        supplies = {it: replace(supply, fleets=fleets[it]) for it, supply in supplies.items()}
    return decide_round(queue, supplies, standing)


def _have_left(supplies: Mapping[UUID, Supply], standing: Standing) -> bool:
    """Whether jobs have given blocks back between the loading of the two."""
    held: Counter[int] = Counter()  # By number, which is far quicker to hash than an id.
    for tenant in standing.tenants:
        held[tenant.host_id.int] += len(tenant.blocks)
    fleets = {fleet.id: fleet for supply in supplies.values() for fleet in supply.fleets}
    hosts = (host for fleet in fleets.values() for host in fleet.hosts)
    return any(len(host.free_blocks) + held[host.id.int] < host.total_blocks for host in hosts)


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


def _settle(
    domain_id: UUID, decisions: Mapping[Entry, Decision], waits: Mapping[Entry, NoRoom], now: datetime
) -> None:
    """Take replicas off the queue: onto their seats, to wait for new instances, or to their end."""
    by_master = _load_replicas(decisions)
    replicas = [(by_master[entry.job_id], decision) for entry, decision in decisions.items()]
    placed: defaultdict[UUID, list[tuple[list[Job], Placed]]] = defaultdict(list)
    launching: defaultdict[UUID, list[tuple[list[Job], Launching]]] = defaultdict(list)
    for jobs, decision in replicas:
        if isinstance(decision, Placed):
            placed[jobs[0].project_id].append((jobs, decision))
        elif isinstance(decision, Launching):
            launching[jobs[0].project_id].append((jobs, decision))
    provisions = {
        it: Provisions.load(it, [(jobs[0], seats) for jobs, seats in own]) for it, own in placed.items()
    }
    with atomic_changes() as changes:
        # First, as fleets are locked before instances.
        holds = [start_launches(changes, launching[it], now=now) for it in sorted(launching)]
        seated = [
            seat_replica(changes, jobs, decision, provisions[project_id], now=now)
            for project_id, own in placed.items()
            for jobs, decision in own
        ]
        allocate(changes, [claim for claims in seated for claim in claims])
        has_preempted = _preempt(changes, waits, now)
        # Then those who found no room deserve another pass.
        has_unused_seats = not (all(holds) and all(seated))
        for jobs, decision in replicas:
            if isinstance(decision, NoRoom) and (
                decision.outlook is Outlook.HOPELESS or not has_unused_seats
            ):
                _fail(changes, jobs, decision, now)
        if has_unused_seats or has_preempted or len(decisions) >= MAX_HEAD:
            changes.nudge(Task.PROCESS_DOMAIN, domain_id)


def _preempt(changes: Changes, waits: Mapping[Entry, NoRoom], now: datetime) -> bool:
    """The message names no run, since that may be of another project."""
    whys = {
        run_id: "Preempted, as the owner of a borrowed quota needs it back."
        if run_id in refusal.borrowers
        else f"Preempted for a run of priority {entry.rank.priority}."
        for entry, refusal in waits.items()
        for run_id in refusal.victims
    }
    return bool(whys and requeue_runs(changes, whys, now=now))


def _fail(changes: Changes, jobs: Sequence[Job], decision: NoRoom, now: datetime) -> None:
    master, why = jobs[0], decision.message
    if decision.outlook is Outlook.BUSY and master.wait_until == master.retry_window_from:
        why += ". Set `retry` to wait for room."
    elif master.launch_after is not None and master.launch_after > now:
        why += f". {master.waits_for}"
    fail_replica(changes, jobs, decision.reason, why, now=now)


def _load_replicas(entries: Collection[Entry]) -> dict[UUID, list[Job]]:
    """Each replica's jobs, by its master's id."""
    by_replica: defaultdict[tuple[UUID, int], list[Job]] = defaultdict(list)
    for job in _waiting_jobs({entry.run_id for entry in entries}):
        by_replica[job.run_id, job.replica_num].append(job)
    replicas = {jobs[0].id: jobs for jobs in by_replica.values()}
    for entry in entries:
        if entry.job_id not in replicas:
            raise Conflict(f"job {entry.job_id} left the queue")
    return replicas


@prepared
def _waiting_jobs(run_ids: Collection[UUID]) -> QuerySet[Job]:
    waiting = Job.objects.waiting().filter(run__in=run_ids, run__status__in=RUN_PROGRESS)
    return waiting.select_related("run").defer("demand", "run__spec").order_by("job_num")
