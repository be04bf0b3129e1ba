"""A domain's snapshot, moved on in time as if each job ran to its time limit."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from uuid import UUID

from dstackd.core.specs.sharing import decayed
from fleets.decisions.blocks import Blocks
from fleets.decisions.capacity import Host
from runs.decisions.candidates import Supply
from runs.decisions.floor import without
from runs.decisions.mounts import Volumes
from runs.decisions.seats import Decision, Placed, Waiting
from runs.decisions.standing import Owner, Standing, Tenant

_HOUR = timedelta(hours=1)

_Stay = tuple[UUID, UUID]  # Of a run on a host.


class Projection:
    def __init__(self, supplies: Mapping[UUID, Supply], standing: Standing) -> None:
        self.supplies, self.standing = supplies, standing
        self._came: Sequence[Tenant] = ()
        # Who may have each port and volume. Of a host's first tenants, a snapshot does not say which has.
        self._port_holders: dict[tuple[UUID, int], set[_Stay]] = {}
        self._volume_holders: dict[UUID, set[_Stay]] = {}
        on_host = _by_host(standing.tenants)
        for supply in supplies.values():
            for host_id, ports in supply.taken_ports.items():
                services = {(it.run_id, host_id) for it in on_host[host_id] if it.is_service}
                self._port_holders |= {(host_id, port): set(services) for port in ports}
            for volume in supply.volumes.values():
                tenants = on_host[volume.instance_id] if volume.instance_id else ()
                self._volume_holders[volume.id] = {(it.run_id, it.host_id) for it in tenants}

    @property
    def next_end(self) -> datetime | None:
        return min((it.ends_by for it in self.standing.tenants if it.ends_by), default=None)

    def seat(
        self, queue: Sequence[Waiting], decisions: Mapping[UUID, Decision], newcomers: Sequence[Tenant]
    ) -> None:
        """Take in a pass. `supplies` shows it after the next `advance`."""
        self._came = newcomers
        self.standing = replace(self.standing, tenants=[*self.standing.tenants, *newcomers])
        for waiting in queue:
            if isinstance(placed := decisions[waiting.job_id], Placed):
                for node, seat in enumerate(placed.seats):
                    stay = waiting.run_id or waiting.job_id, seat.host.id
                    if seat.port:
                        self._port_holders.setdefault((seat.host.id, seat.port), set()).add(stay)
                    for volume in placed.volumes_of(node):
                        self._volume_holders[volume.id].add(stay)

    def stop(self, victim_ids: Collection[UUID]) -> list[Tenant]:
        """End these runs now, with the jobs that are leaving. Return those that go back to the queue."""
        now, tenants = self.standing.now, self.standing.tenants
        ending = [
            it._replace(ends_by=now) if it.is_leaving or it.run_id in victim_ids else it for it in tenants
        ]
        self.standing = replace(self.standing, tenants=ending)
        return [it for it in tenants if it.run_id in victim_ids or (it.is_leaving and it.is_requeued)]

    def advance(self, now: datetime) -> None:
        ended = [it for it in self.standing.tenants if it.ends_by and it.ends_by <= now]
        self.standing = _later(self.standing, now)
        stays = {(it.run_id, it.host_id) for it in self.standing.tenants}
        for holders in (*self._port_holders.values(), *self._volume_holders.values()):
            holders &= stays
        ports: defaultdict[UUID, list[int]] = defaultdict(list)
        for host_id, port in (it for it, holders in self._port_holders.items() if holders):
            ports[host_id].append(port)
        came, went = _by_host(self._came), _by_host(ended)
        self.supplies = {
            project_id: Supply(
                [
                    replace(it, hosts=tuple(_after(host, came, went) for host in it.hosts), growth=None)
                    for it in supply.fleets
                ],
                volumes=self._as_held(supply.volumes),
                taken_ports=ports,
            )
            for project_id, supply in self.supplies.items()
        }

    def _as_held(self, volumes: Volumes) -> Volumes:
        host_ids = {it: host_id for it, holders in self._volume_holders.items() for _, host_id in holders}
        return {
            name: it if it.is_shared else replace(it, instance_id=host_ids.get(it.id))
            for name, it in volumes.items()
        }


def _later(standing: Standing, now: datetime) -> Standing:
    """What the tenants use until then counts against their owners' shares and budgets."""
    passed = now - standing.now
    gpu_hours = defaultdict(float, {it: decayed(used, age=passed) for it, used in standing.gpu_hours.items()})
    spent: defaultdict[Owner, float] = defaultdict(float)
    for (owner, gpu_count, price, until), count in _alike_until(standing.tenants, now).items():
        hours = count * (max(until - standing.now, timedelta()) / _HOUR)
        gpu_hours[owner] += decayed(gpu_count * hours, age=passed / 2)
        for payer in {owner, owner.project}:
            spent[payer] += price * hours
    limits = {
        owner: it if it.money_left is None else replace(it, money_left=it.money_left - spent[owner])
        for owner, it in standing.limits.items()
    }
    staying = [it for it in standing.tenants if not it.ends_by or it.ends_by > now]
    return Standing(now, limits, staying, gpu_hours)


def _alike_until(tenants: Sequence[Tenant], now: datetime) -> Counter[tuple[Owner, int, float, datetime]]:
    """Few of them end by then, so most of a large estate's are of a few kinds."""
    return Counter((it.owner, it.gpu_count, it.price, min(it.ends_by or now, now)) for it in tenants)


def _after(host: Host, came: Mapping[UUID, Sequence[Tenant]], went: Mapping[UUID, Sequence[Tenant]]) -> Host:
    if host.id not in came and host.id not in went:
        return host  # With what it has cached.
    free = {*without(host.free_blocks, _blocks(came.get(host.id, ()))), *_blocks(went.get(host.id, ()))}
    return replace(host, free_blocks=tuple(sorted(free)))


def _blocks(tenants: Sequence[Tenant]) -> Blocks:
    return tuple(block for tenant in tenants for block in tenant.blocks)


def _by_host(tenants: Sequence[Tenant]) -> defaultdict[UUID, list[Tenant]]:
    on_host: defaultdict[UUID, list[Tenant]] = defaultdict(list)
    for tenant in tenants:
        on_host[tenant.host_id].append(tenant)
    return on_host
