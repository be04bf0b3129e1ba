"""Which room to hold for a replica that does not fit yet: that which comes free first."""

from collections.abc import Callable, Sequence
from datetime import datetime
from typing import NamedTuple

from fleets.decisions.blocks import Blocks
from fleets.decisions.capacity import Host
from runs.decisions.candidates import Candidate
from runs.decisions.floor import Floor, Reservation, without
from runs.decisions.seats import Seat, Waiting
from runs.decisions.standing import UNKNOWN_END, Tenant

Options = Sequence[tuple[Candidate, Sequence[Host]]]  # For each fleet, the hosts that the replica may have.


class _Prospect(NamedTuple):
    ready_at: datetime
    lacking: int  # Where no end is known, the emptiest host is the best guess. It stays so once reserved.
    blocks: Blocks  # That are free by then, those that are free now last.


def decide_reservation(
    waiting: Waiting, options: Options, floor: Floor, may_evict: Callable[[Tenant], bool]
) -> Reservation | None:
    """None if services, which never end, are in the way everywhere."""
    nodes, choices = waiting.demand.nodes, []
    for candidate, hosts in options:
        prospects = [(it, host) for host in hosts if (it := _prospect(candidate, host, floor, may_evict))]
        if len(best := sorted(prospects, key=lambda pair: pair[0][:2])[:nodes]) == nodes:
            choices.append((best[-1][0].ready_at, sum(it.lacking for it, _ in best), candidate, best))
    if not choices:
        return None
    ready_at, _, candidate, best = min(choices, key=lambda choice: choice[:2])
    if ready_at == UNKNOWN_END:  # Any block that comes free may be the one that it needs.
        return Reservation(waiting, [Seat(host, host.layout.all_blocks) for _, host in best], None)
    seats = [Seat(host, candidate.blocks_on(host, it.blocks) or it.blocks) for it, host in best]
    return Reservation(waiting, seats, ready_at)


def strict_reservation(reservation: Reservation, options: Options) -> Reservation:
    seats = [Seat(host, host.layout.all_blocks) for _, hosts in options for host in hosts]
    return Reservation(reservation.holder, seats, reservation.starts_by, is_strict=True)


def _prospect(
    candidate: Candidate, host: Host, floor: Floor, may_evict: Callable[[Tenant], bool]
) -> _Prospect | None:
    blocks, ready_at = floor.free[host.id], floor.now
    endings, at_hand = [], len(blocks)
    for it in floor.tenants[host.id]:
        end = it.ends_by or UNKNOWN_END
        if it.is_leaving or end <= floor.now or (not it.rank.is_firm and may_evict(it)):
            end, at_hand = floor.now, at_hand + len(it.blocks)
        endings.append((end, it.is_service, it.blocks))
    needed = len(candidate.blocks_on(host, host.layout.all_blocks) or ())
    for end, is_service, held in sorted(endings):
        if len(blocks) >= needed and candidate.blocks_on(host, tuple(sorted(blocks))):
            break
        if is_service and end == UNKNOWN_END:
            return None
        blocks, ready_at = (*held, *without(blocks, held)), end
    # Blocks that are taken without a known tenant are a moment ahead of the snapshot.
    return _Prospect(ready_at if len(blocks) >= needed else UNKNOWN_END, needed - at_hand, blocks)
