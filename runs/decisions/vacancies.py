"""The hosts that have room for a demand, the best first, as a pass fills them."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from uuid import UUID

from fleets.decisions.capacity import Host
from runs.decisions.candidates import Candidate
from runs.decisions.floor import Floor, Preference
from runs.decisions.seats import Seat


class Vacancies:
    """Only a host that has lost blocks is ranked again, so a burst does not cost replicas times hosts."""

    def __init__(self, candidate: Candidate, floor: Floor) -> None:
        self._candidate, self._floor = candidate, floor
        self._takes_seen = len(floor.taken_host_ids)
        hosts = enumerate(candidate.hosts)
        self._ranks: dict[UUID, tuple[Preference, int]] = {
            host.id: (it, position) for position, host in hosts if (it := self._preference(host))
        }
        self._order = sorted(self._ranks.values())

    def __len__(self) -> int:
        self._catch_up()
        return len(self._order)

    def __iter__(self) -> Iterator[Host]:
        self._catch_up()
        return (self._candidate.hosts[position] for _, position in self._order)

    def _catch_up(self) -> None:
        for host_id in self._floor.taken_host_ids[self._takes_seen :]:
            if rank := self._ranks.pop(host_id, None):
                del self._order[bisect_left(self._order, rank)]
                if preference := self._preference(self._candidate.hosts[rank[1]]):
                    self._ranks[host_id] = (preference, rank[1])
                    insort(self._order, self._ranks[host_id])
        self._takes_seen = len(self._floor.taken_host_ids)

    def _preference(self, host: Host) -> Preference | None:
        free = self._floor.free[host.id]
        blocks = free and self._candidate.blocks_on(host, free)
        return self._floor.preference(Seat(host, blocks)) if blocks else None
