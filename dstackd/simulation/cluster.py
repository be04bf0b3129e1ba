"""The simulated hosts: who holds which blocks, and who has used how much lately."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from uuid import UUID

from dstackd.core.specs.sharing import decayed
from dstackd.simulation.workload import Workload
from fleets.decisions.blocks import Blocks
from runs.decisions.candidates import Supply
from runs.decisions.floor import without
from runs.decisions.seats import Seat, Waiting
from runs.decisions.standing import Limits, Owner, Standing, Tenant


class Cluster:
    """It stands for the database, and gives the pass what `runs.supply` and `runs.standing` would load."""

    def __init__(self, workload: Workload, limits: Mapping[Owner, Limits], now: datetime) -> None:
        self.now = now
        self._fleets, self._limits = workload.fleets, limits
        self._hosts = dict(workload.hosts)
        self._tenants: dict[UUID, list[Tenant]] = {}  # By run.
        self._held_gpus: Counter[Owner] = Counter()
        self._gpu_hours: dict[Owner, float] = {}

    @property
    def is_empty(self) -> bool:
        return not self._tenants

    @property
    def free_blocks(self) -> int:
        return sum(len(host.free_blocks) for host in self._hosts.values())

    def supply_of(self, project_id: UUID) -> Supply:
        fleets = self._fleets[project_id]
        return Supply([replace(it, hosts=tuple(self._hosts[host.id] for host in it.hosts)) for it in fleets])

    def standing(self) -> Standing:
        tenants = [tenant for of_run in self._tenants.values() for tenant in of_run]
        return Standing(self.now, self._limits, tenants, self._gpu_hours)

    def advance_to(self, now: datetime) -> None:
        age, self.now = now - self.now, now
        hours = age / timedelta(hours=1)
        self._gpu_hours = {
            owner: decayed(self._gpu_hours.get(owner, 0), age=age) + decayed(gpus * hours, age=age / 2)
            for owner, gpus in self._held_gpus.items()
        }

    def seat(self, waiting: Waiting, seats: Sequence[Seat]) -> None:
        self._tenants[waiting.job_id] = [
            Tenant(
                *(waiting.job_id, waiting.owner, waiting.rank, seat.host.id, seat.blocks, seat.host.gpu_name),
                *(len(seat.gpus), seat.price, self.now, waiting.ends_by(self.now)),
            )
            for seat in seats
        ]
        for seat in seats:
            self._held_gpus[waiting.owner] += len(seat.gpus)
            self._set_free(seat.host.id, without(self._hosts[seat.host.id].free_blocks, seat.blocks))

    def give_notice(self, run_id: UUID) -> None:
        self._tenants[run_id] = [
            it._replace(is_leaving=True, is_requeued=True) for it in self._tenants[run_id]
        ]

    def release(self, run_id: UUID) -> None:
        for tenant in self._tenants.pop(run_id):
            self._held_gpus[tenant.owner] -= tenant.gpu_count
            free = {*self._hosts[tenant.host_id].free_blocks, *tenant.blocks}
            self._set_free(tenant.host_id, tuple(sorted(free)))

    def _set_free(self, host_id: UUID, blocks: Blocks) -> None:
        self._hosts[host_id] = replace(self._hosts[host_id], free_blocks=blocks)
