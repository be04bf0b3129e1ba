"""The scheduling pass: from a queue and a snapshot of the fleets to who goes where."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from uuid import UUID

from fleets.decisions.blocks import Blocks
from fleets.decisions.capacity import FleetCapacity, Host
from runs.decisions.demand import Asker, Candidate, Candidates, Demand, find_candidates

Shape = tuple[str, Asker]
FreeBlocks = Mapping[UUID, Blocks]


@dataclass(frozen=True)
class Waiting:
    """A replica that needs room, named by its master job."""

    job_id: UUID
    shape: Shape
    demand: Demand


@dataclass(frozen=True)
class Seat:
    host: Host
    blocks: Blocks

    @property
    def price(self) -> float:
        return self.host.price_of(self.blocks)

    @property
    def is_whole_host(self) -> bool:
        return len(self.blocks) == self.host.total_blocks

    @property
    def gpus(self) -> list[int]:
        return self.host.layout.gpu_positions(self.blocks)


@dataclass(frozen=True)
class Placed:
    fleet: FleetCapacity
    seats: tuple[Seat, ...]  # One for each node, the master's first.


@dataclass(frozen=True)
class NoRoom:
    why: str
    is_worth_waiting: bool = False  # Hosts that would do exist.


def decide_placements(
    queue: Sequence[Waiting], fleets: Sequence[FleetCapacity]
) -> dict[UUID, Placed | NoRoom]:
    """Go through `queue` in order. A replica gets all of its seats or none."""
    free = {host.id: host.free_blocks for fleet in fleets for host in fleet.hosts}
    candidates: dict[Shape, Candidates] = {}
    blocked: dict[Shape, NoRoom] = {}  # Room only shrinks during a pass, so one refusal stands for its shape.
    decisions: dict[UUID, Placed | NoRoom] = {}
    for waiting in queue:
        if waiting.shape not in candidates:
            candidates[waiting.shape] = find_candidates(waiting.demand, waiting.shape[1], fleets)
        decision = blocked.get(waiting.shape) or _place(candidates[waiting.shape], waiting.demand.nodes, free)
        decisions[waiting.job_id] = decision
        if isinstance(decision, NoRoom):
            blocked[waiting.shape] = decision
            continue
        for seat in decision.seats:
            free[seat.host.id] = tuple(block for block in free[seat.host.id] if block not in seat.blocks)
    return decisions


def _place(candidates: Candidates, nodes: int, free: FreeBlocks) -> Placed | NoRoom:
    options = [
        Placed(candidate.fleet, seats)
        for candidate in candidates.fleets
        if len(seats := _best_seats(candidate, free)[:nodes]) == nodes
    ]
    if options:
        return min(options, key=lambda placed: _preference(placed.seats[-1], free))
    return NoRoom(
        candidates.why_none or _why_full(candidates, nodes), is_worth_waiting=not candidates.why_none
    )


def _best_seats(candidate: Candidate, free: FreeBlocks) -> tuple[Seat, ...]:
    seats = [
        Seat(host, blocks)
        for host in candidate.hosts
        if host.trouble is None and (blocks := candidate.blocks_on(host, free[host.id]))
    ]
    return tuple(sorted(seats, key=lambda seat: _preference(seat, free)))


def _preference(seat: Seat, free: FreeBlocks) -> tuple[bool, float, int, int]:
    """The cheapest; then the one that ties up the fewest GPUs; then the fullest, so whole hosts stay free."""
    return seat.host.is_silent, seat.price, len(seat.gpus), len(free[seat.host.id])


def _why_full(candidates: Candidates, nodes: int) -> str:
    hosts = [host for candidate in candidates.fleets for host in candidate.hosts]
    if all(host.trouble for host in hosts):
        return f"No matching instance is usable: {hosts[0].name} {hosts[0].trouble}"
    if nodes > 1:
        return f"No fleet has {nodes} matching instances free"
    return "All matching instances are busy" + (" or unusable" if any(host.trouble for host in hosts) else "")
