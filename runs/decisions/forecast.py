"""When waiting replicas would start: the pass, played forward as jobs reach their time limits."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from uuid import UUID

from fleets.decisions.blocks import Blocks
from fleets.decisions.capacity import FleetCapacity, Host
from runs.decisions.candidates import Supply
from runs.decisions.floor import without
from runs.decisions.rounds import Round
from runs.decisions.seats import NoRoom, Outlook, Waiting
from runs.decisions.standing import Standing, Tenant

MAX_STARTS = 50
MAX_EFFORT = 100_000  # The tenants and replicas that all of its passes look at.

_MINUTE = timedelta(minutes=1)
_MAY_GET_ROOM = (Outlook.BUSY, Outlook.STARTING)


def decide_starts(
    queue: Sequence[Waiting], supplies: Mapping[UUID, Supply], standing: Standing
) -> dict[UUID, datetime]:
    """For the next to start, by job: if nothing is submitted or launched, and no job ends before its limit.

    `queue` needs only the first `MAX_STARTS` of each lane.
    """
    starts: dict[UUID, datetime] = {}
    supplies = {it: _without_launches(supply) for it, supply in supplies.items()}
    effort = 0
    while queue and len(starts) < MAX_STARTS and effort < MAX_EFFORT:
        effort += len(queue) + len(standing.tenants)
        decisions = (played := Round(queue, supplies, standing)).play()
        refusals = {job_id: it for job_id, it in decisions.items() if isinstance(it, NoRoom)}
        starts |= {job_id: standing.now for job_id in decisions if job_id not in refusals}
        queue = [
            it if it.is_reserving == refusal.reserves else replace(it, is_reserving=refusal.reserves)
            for it in queue
            if (refusal := refusals.get(it.job_id)) and refusal.outlook in _MAY_GET_ROOM
        ]
        victim_ids = {run_id for refusal in refusals.values() for run_id in refusal.victims}
        tenants = [
            it._replace(ends_by=standing.now) if it.is_leaving or it.run_id in victim_ids else it
            for it in (*standing.tenants, *played.newcomers)
        ]
        if (next_end := min((it.ends_by for it in tenants if it.ends_by), default=None)) is None:
            break
        now = _next_minute(max(next_end, standing.now))
        ended = [it for it in tenants if it.ends_by and it.ends_by <= now]
        staying = [it for it in tenants if not it.ends_by or it.ends_by > now]
        supplies = _after(supplies, played.newcomers, ended)
        standing = replace(standing, now=now, tenants=staying)
    return starts


def _without_launches(supply: Supply) -> Supply:
    fleets = [replace(fleet, growth=None) for fleet in supply.fleets]
    return replace(supply, fleets=fleets, may_create_fleets=False)


def _after(
    supplies: Mapping[UUID, Supply], came: Sequence[Tenant], ended: Sequence[Tenant]
) -> dict[UUID, Supply]:
    taken, freed = _blocks_by_host(came), _blocks_by_host(ended)

    def update(host: Host) -> Host:
        if host.id not in taken and host.id not in freed:
            return host  # With what it has cached.
        free = {*without(host.free_blocks, taken[host.id]), *freed[host.id]}
        return replace(host, free_blocks=tuple(sorted(free)))

    def with_hosts(fleet: FleetCapacity) -> FleetCapacity:
        return replace(fleet, hosts=tuple(map(update, fleet.hosts)))

    return {it: replace(supply, fleets=[*map(with_hosts, supply.fleets)]) for it, supply in supplies.items()}


def _blocks_by_host(tenants: Sequence[Tenant]) -> defaultdict[UUID, Blocks]:
    blocks: defaultdict[UUID, Blocks] = defaultdict(tuple)
    for tenant in tenants:
        blocks[tenant.host_id] += tenant.blocks
    return blocks


def _next_minute(moment: datetime) -> datetime:
    """Jobs that end within one minute share a pass."""
    start = moment.replace(second=0, microsecond=0)
    return start if start == moment else start + _MINUTE
