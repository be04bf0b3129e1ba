"""What a drain would do, from the scheduler's own decisions. It writes nothing."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from uuid import UUID

from dstackd.core.models import Project
from fleets.capacity import load_capacity
from fleets.decisions.capacity import FleetCapacity, Host
from fleets.maintenance import find_hosts
from fleets.models import Allocation
from fleets.statuses import Drain
from runs.decisions.demand import Asker, Demand
from runs.decisions.drains import Fate
from runs.decisions.placement import decide_placements
from runs.decisions.seats import Decision, Launching, NoRoom, Outlook, Placed, Waiting
from runs.maintenance.drains import fate_of
from runs.models import Job
from runs.supply import load_supply

Block = tuple[UUID, int]  # An instance's id, and a number there.


@dataclass(frozen=True)
class Move:
    job: Job
    instance_name: str
    fate: Fate
    has_room: bool | None = None  # None if it needs none.
    room: str = ""  # Where, or why there is none.


def preview_drain(
    project: Project, instance_ids: Collection[UUID], drain: Drain, *, now: datetime
) -> list[Move]:
    """Those that move compete for the room that is free now. The queue and quotas are left out."""
    names = {host.id: host.name for host in find_hosts(project, instance_ids)}
    held = Job.objects.filter(allocation__instance__in=names, allocation__released_at=None)
    held = held.select_related("allocation", "project", "run__user")
    jobs = held.order_by("-run__priority", "run__triggered_at", "run_id", "replica_num", "job_num")
    fates = {job: fate_of(job, drain) for job in jobs}
    decisions = _find_room(fates, names.keys(), now)
    moves = []
    for job, fate in fates.items():
        assert job.allocation is not None
        move = Move(job, names[job.allocation.instance_id], fate)
        if decision := decisions.get((job.run_id, job.replica_num)):
            has_room, room = _describe(decision)
            # The words for a borrower's job would name the borrower's own fleets.
            move = replace(move, has_room=has_room, room=room if job.project_id == project.id else "")
        moves.append(move)
    return moves


def _find_room(
    fates: Mapping[Job, Fate], drained_ids: Collection[UUID], now: datetime
) -> dict[tuple[UUID, int], Decision]:
    """By run and replica. Any one job stands for its replica."""
    by_project: defaultdict[UUID, dict[tuple[UUID, int], Job]] = defaultdict(dict)
    for job, fate in fates.items():
        if fate in (Fate.REPLACE, Fate.REQUEUE):
            by_project[job.project_id].setdefault((job.run_id, job.replica_num), job)
    freed = _blocks_of({job.run_id for job, fate in fates.items() if fate is Fate.REQUEUE})
    staying = (job for job, fate in fates.items() if job.has_volumes and fate in (Fate.REPLACE, Fate.STAY))
    still_mounted = {name for job in staying for name in Demand.model_validate(job.demand).mounts.names}
    taken: set[Block] = set()  # Projects may share fleets.
    decisions: dict[tuple[UUID, int], Decision] = {}
    for project_id, replicas in by_project.items():
        queue = [_as_waiting(job, fates[job]) for job in replicas.values()]
        fleets = [_as_it_would_be(fleet, drained_ids, freed, taken) for fleet in load_capacity(project_id)]
        supply = load_supply(project_id, fleets, [waiting.demand for waiting in queue], now=now)
        volumes = {
            name: volume if name in still_mounted else replace(volume, instance_id=None)
            for name, volume in supply.volumes.items()
        }
        decided = decide_placements(queue, replace(supply, volumes=volumes))
        decisions |= {replica: decided[job.id] for replica, job in replicas.items()}
        seats = (seat for it in decided.values() if isinstance(it, Placed | Launching) for seat in it.seats)
        taken |= {(seat.host.id, block) for seat in seats for block in seat.blocks}
    return decisions


def _blocks_of(run_ids: Collection[UUID]) -> set[Block]:
    """A task of several nodes also gives up hosts that are not drained."""
    held = Allocation.objects.filter(owner_id__in=run_ids, released_at=None)
    return {
        (host_id, block) for host_id, blocks in held.values_list("instance_id", "blocks") for block in blocks
    }


def _as_waiting(job: Job, fate: Fate) -> Waiting:
    """A service keeps to its fleet. A run that is requeued lets go of it."""
    fleet_id = job.run.fleet_id if fate is Fate.REPLACE else None
    asker = Asker(job.project.name, job.run.user.is_global_admin, fleet_id)
    return Waiting(job.id, (job.shape, asker), Demand.model_validate(job.demand))


def _as_it_would_be(
    fleet: FleetCapacity, drained_ids: Collection[UUID], freed: set[Block], taken: set[Block]
) -> FleetCapacity:
    def change(host: Host) -> Host:
        if host.id in drained_ids:
            return replace(host, trouble="is to be drained")
        free = ({(host.id, block) for block in host.free_blocks} | freed) - taken
        return replace(host, free_blocks=tuple(it for it in host.layout.all_blocks if (host.id, it) in free))

    return replace(fleet, hosts=tuple(map(change, fleet.hosts)))


def _describe(decision: Decision) -> tuple[bool, str]:
    if isinstance(decision, NoRoom):
        return decision.outlook is Outlook.STARTING, decision.why
    if isinstance(decision, Launching):
        return True, f"On a new instance, at ${decision.expected.price:g} an hour"
    return True, f"On {', '.join(seat.host.name for seat in decision.seats)}"
