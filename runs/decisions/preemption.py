"""Which preemptible runs to stop for a replica: those that really make room, and lose the least work."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from datetime import timedelta
from uuid import UUID

from fleets.decisions.blocks import Blocks
from fleets.decisions.capacity import Host
from runs.decisions.candidates import Candidate
from runs.decisions.floor import Floor
from runs.decisions.reservations import Options
from runs.decisions.seats import Seat
from runs.decisions.standing import Standing, Tenant

RESTART_COST = timedelta(minutes=1)  # So that of runs that have only just started, the fewest are stopped.


@dataclass(frozen=True)
class Clearing:
    fleet_id: UUID
    seats: tuple[Seat, ...] = ()
    tenants: tuple[Tenant, ...] = ()  # That have to go. Some may be leaving already.
    cost: float = 0


class Preemptions:
    def __init__(self, standing: Standing, floor: Floor) -> None:
        self._floor = floor
        self._costs: defaultdict[UUID, float] = defaultdict(float)  # By run: all its nodes are stopped.
        for tenant in standing.tenants:
            if not tenant.rank.is_firm and not tenant.is_leaving:
                held_for = standing.now - tenant.since + RESTART_COST
                self._costs[tenant.run_id] += held_for / timedelta(hours=1) * max(tenant.gpu_count, 1)
        # Only on these can blocks be freed.
        self._host_ids = {it.host_id for it in standing.tenants if it.is_leaving or not it.rank.is_firm}
        self.are_possible = bool(self._costs) or any(tenant.is_requeued for tenant in standing.tenants)
        self._stopped_ids: set[UUID] = set()

    def could_help(self, options: Options, may_evict: Callable[[Tenant], bool]) -> bool:
        """Whether there is a run to preempt on these hosts, or one that has been."""
        tenants = (
            it
            for _, hosts in options
            for host in hosts
            if host.id in self._host_ids
            for it in self._floor.tenants[host.id]
        )
        return any(it.is_requeued or (it.run_id in self._costs and may_evict(it)) for it in tenants)

    def find(self, nodes: int, options: Options, may_evict: Callable[[Tenant], bool]) -> Clearing | None:
        """Jobs that are ending by themselves cost nothing, so it may need no run to be stopped."""
        found = (self._in_fleet(nodes, candidate, hosts, may_evict) for candidate, hosts in options)
        best = min(filter(None, found), key=lambda clearing: clearing.cost, default=None)
        return best if best and best.tenants else None

    def commit(self, clearing: Clearing) -> tuple[UUID, ...]:
        """Return the runs to stop."""
        new = {it.run_id: None for it in clearing.tenants if not it.is_leaving}
        victims = tuple(run_id for run_id in new if run_id not in self._stopped_ids)
        self._stopped_ids.update(victims)
        return victims

    def _in_fleet(
        self, nodes: int, candidate: Candidate, hosts: Sequence[Host], may_evict: Callable[[Tenant], bool]
    ) -> Clearing | None:
        """Host by host, the cheapest first. A run that one of them stops costs nothing on the others."""
        paid_ids, whole = set(self._stopped_ids), Clearing(candidate.fleet.id)
        hosts = [it for it in hosts if it.id in self._host_ids or (nodes > 1 and self._floor.free[it.id])]
        left = {host.id: it for host in hosts if (it := self._on_host(candidate, host, may_evict, paid_ids))}
        if len(left) < nodes:
            return None
        for _ in range(nodes):
            best = left.pop(min(left, key=lambda host_id: left[host_id].cost))
            seats, tenants = whole.seats + best.seats, whole.tenants + best.tenants
            whole = Clearing(whole.fleet_id, seats, tenants, whole.cost + best.cost)
            paid_ids |= (new_ids := {tenant.run_id for tenant in best.tenants})
            for host_id, clearing in left.items():
                if any(tenant.run_id in new_ids for tenant in clearing.tenants):
                    again = self._on_host(candidate, clearing.seats[0].host, may_evict, paid_ids)
                    left[host_id] = again or clearing
        return whole

    def _on_host(
        self,
        candidate: Candidate,
        host: Host,
        may_evict: Callable[[Tenant], bool],
        paid_ids: Collection[UUID],
    ) -> Clearing | None:
        """A knapsack: for each number of blocks, the cheapest tenants that hold so many."""
        floor = self._floor
        free = floor.unreserved(host, floor.free[host.id])
        cheapest: dict[int, tuple[float, Blocks, tuple[Tenant, ...]]] = {len(free): (0, free, ())}
        for tenant in floor.tenants[host.id]:
            is_paid = tenant.is_leaving or tenant.run_id in paid_ids
            # One that this pass has placed has no cost, and is not there to be stopped.
            if not (is_paid or (tenant.run_id in self._costs and may_evict(tenant))):
                continue
            price, held = 0 if is_paid else self._costs[tenant.run_id], floor.unreserved(host, tenant.blocks)
            for count, (cost, blocks, tenants) in list(cheapest.items()):
                if count + len(held) not in cheapest or cost + price < cheapest[count + len(held)][0]:
                    cheapest[count + len(held)] = (cost + price, blocks + held, (*tenants, tenant))
        for cost, blocks, tenants in sorted(cheapest.values(), key=lambda it: (it[0], len(it[1]))):
            if taken := candidate.blocks_on(host, tuple(sorted(blocks))):
                return Clearing(candidate.fleet.id, (Seat(host, taken),), tenants, cost)
        return None
