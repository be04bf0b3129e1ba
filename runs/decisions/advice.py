"""What a waiting replica is told beyond the cause: when it may start, and what would let it start now."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from runs.decisions.candidates import Candidate, and_others
from runs.decisions.demand import Demand
from runs.decisions.floor import Floor, Reservation
from runs.decisions.seats import Waiting
from runs.decisions.standing import UNKNOWN_END
from runs.specs.extras import PREEMPTIBLE


def being_next(reservation: Reservation) -> str:
    first, *others = reservation.seats
    where = f"Room is reserved for it on {first.host.name}{and_others(len(others))}"
    if reservation.starts_by is None:
        return f"{where}, where a job has no `max_duration`"
    return f"{where}, and {_free_by(reservation.starts_by)}"


def keeping_quota(until: datetime) -> str:
    kept = "They are kept for it as they come free"
    return kept if until == UNKNOWN_END else f"{kept}, and enough {_free_by(until)}"


def expected_start(moment: datetime) -> str:
    return f"Its estimated start is {_minute(moment)}"


def way_past(reservation: Reservation, waiting: Waiting, now: datetime) -> str:
    holder, ways = reservation.holder, []
    is_known = holder.owner.project_id == waiting.owner.project_id
    told = f"The free blocks are reserved for {f'run {holder.name}' if is_known else 'another project'}"
    if not reservation.is_strict:
        if reservation.starts_by is not None and reservation.starts_by > now:
            ways.append(f"`max_duration` and `stop_duration` that end by {_minute(reservation.starts_by)}")
        if waiting.demand.port is None and holder.rank.may_preempt(waiting.rank._replace(is_firm=False)):
            ways.append(f"the tag `{PREEMPTIBLE}`")
    return f"{told}. It could start now with {', or with '.join(ways)}" if ways else told


def room_for_less(demand: Demand, candidates: Sequence[Candidate], floor: Floor) -> str:
    rooms = [
        [
            (host, floor.unreserved(host, free))
            for host in it.hosts
            if (free := floor.free[host.id]) and not host.trouble
        ]
        for it in candidates
    ]
    if demand.nodes > 1:
        nodes = max((sum(len(free) == host.total_blocks for host, free in room) for room in rooms), default=0)
        return f"There is room now for `nodes: {nodes}`" if 0 < nodes < demand.nodes else ""
    gpus = max((len(host.layout.gpu_positions(free)) for room in rooms for host, free in room), default=0)
    wanted = demand.resources.gpu.count.min if demand.resources.gpu else None
    return f"There is room now for `gpu: {gpus}`" if 0 < gpus < (wanted or 0) else ""


def _free_by(moment: datetime) -> str:
    return f"should be free by {_minute(moment + timedelta(seconds=59))}"


def _minute(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M} UTC"
