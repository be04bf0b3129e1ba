"""The blocks of all hosts as a pass goes on: free, held or reserved."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

from fleets.decisions.blocks import Blocks
from fleets.decisions.capacity import Host
from runs.decisions.seats import Seat, Waiting
from runs.decisions.standing import Standing, Tenant

Preference = tuple[bool, float, int, int]  # The lowest is the best.


@dataclass(frozen=True)
class Reservation:
    holder: Waiting
    seats: Sequence[Seat]
    starts_by: datetime | None  # None: nobody knows.
    is_strict: bool = False

    def lets_in(self, waiting: Waiting, now: datetime) -> bool:
        """Only what will have ended by then, or can be preempted."""
        if self.is_strict:
            return False
        end = waiting.ends_by(now)
        is_in_time = end is not None and self.starts_by is not None and end <= self.starts_by
        return is_in_time or self.holder.rank.may_preempt(waiting.rank)


class Floor:
    def __init__(self, standing: Standing) -> None:
        self.now = standing.now
        self.free: dict[UUID, Blocks] = {}
        self.taken_host_ids: list[UUID] = []  # One for each seat that has been taken, in order.
        self.ports: defaultdict[UUID, set[int]] = defaultdict(set)
        self.tenants: defaultdict[UUID, list[Tenant]] = defaultdict(list)
        self._reservations: dict[UUID, list[tuple[Blocks, Reservation]]] = {}
        for tenant in standing.tenants:
            self.tenants[tenant.host_id].append(tenant)

    def add(self, hosts: Iterable[Host], taken_ports: Mapping[UUID, Collection[int]]) -> None:
        """A shared fleet's come once for each project."""
        for host in hosts:
            self.free.setdefault(host.id, host.free_blocks)
        for host_id, ports in taken_ports.items():
            self.ports[host_id].update(ports)

    def take(self, seat: Seat) -> None:
        self.free[seat.host.id] = without(self.free[seat.host.id], seat.blocks)
        self.taken_host_ids.append(seat.host.id)
        if seat.port:
            self.ports[seat.host.id].add(seat.port)

    def preference(self, seat: Seat) -> Preference:
        """The cheapest; then what ties up the fewest GPUs; then the fullest, so whole hosts stay free."""
        return seat.host.is_silent, seat.price, len(seat.gpus), len(self.free[seat.host.id])

    def reserve(self, reservation: Reservation) -> None:
        for seat in reservation.seats:
            self._reservations.setdefault(seat.host.id, []).append((seat.blocks, reservation))

    @property
    def reserved_host_ids(self) -> Collection[UUID]:
        return self._reservations.keys()

    def unreserved(self, host: Host, blocks: Blocks) -> Blocks:
        for reserved, _ in self._reservations.get(host.id, ()):
            blocks = without(blocks, reserved)
        return blocks

    def free_for(self, waiting: Waiting, host: Host) -> tuple[Blocks, Reservation | None]:
        """With a reservation that keeps it from the other free blocks."""
        free, hindrance = self.free[host.id], None
        for reserved, reservation in self._reservations.get(host.id, ()):
            if not reservation.lets_in(waiting, self.now):
                free, hindrance = without(free, reserved), hindrance or reservation
        return free, hindrance


def without(blocks: Blocks, others: Collection[int]) -> Blocks:
    return tuple(block for block in blocks if block not in others)
