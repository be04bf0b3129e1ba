"""When waiting replicas would start: the pass, played forward as jobs reach their time limits."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import islice
from typing import TypeGuard
from uuid import UUID

from runs.decisions.candidates import Supply, find_candidates
from runs.decisions.projection import Projection
from runs.decisions.rounds import Round
from runs.decisions.seats import Decision, NoRoom, Outlook, Placed, Waiting
from runs.decisions.standing import Standing, Tenant

MAX_STARTS = 50
MAX_EFFORT = 100_000  # The tenants, replicas and hosts that all of its passes look at.

_MINUTE = timedelta(minutes=1)


def decide_starts(
    queue: Sequence[Waiting],
    supplies: Mapping[UUID, Supply],
    standing: Standing,
    wait_until: Mapping[UUID, datetime],
) -> dict[UUID, datetime]:
    """For the next to start, by job: if nothing more is submitted or launched, and no job ends early.

    `queue` needs only the first `MAX_STARTS` of each lane, since it stops once so many have left the queue.
    """
    left: dict[UUID, datetime | None] = {}  # In turn. None: it gets a new instance, or waits no longer.
    projection, with_hosts, effort = Projection(supplies, standing), _with_hosts(queue, supplies), 0
    while queue and len(left) < MAX_STARTS and effort < MAX_EFFORT:
        now = projection.standing.now
        effort += _effort_of(queue, projection)
        decisions = (played := Round(queue, projection.supplies, projection.standing)).play()
        left |= {
            job_id: now if isinstance(it, Placed) else None
            for job_id, it in decisions.items()
            if _is_served(it)
        }
        refusals = {job_id: it for job_id, it in decisions.items() if _awaits_an_end(it)}
        projection.seat(queue, decisions, played.newcomers)
        requeued = projection.stop({run_id for it in refusals.values() for run_id in it.victims})
        if (moment := projection.next_end) is None:
            break
        queue = [
            _told(it, refusals[it.job_id])
            for it in queue
            if it.job_id in refusals and it.job_id in with_hosts
        ]
        queue = _ahead_of_requeued(queue, requeued)
        # One for which room is being made waits for that in any case.
        mortal = [it for it in queue if refusals[it.job_id].outlook is Outlook.BUSY]
        moment = max(now, min([moment, *(wait_until[it.job_id] for it in mortal if it.is_reserving)]))
        left |= {it.job_id: None for it in mortal if wait_until[it.job_id] <= moment}
        queue = [it for it in queue if it.job_id not in left]
        projection.advance(_next_minute(moment))
    return {job_id: start for job_id, start in islice(left.items(), MAX_STARTS) if start}


def _is_served(decision: Decision) -> bool:
    """It has room, or an instance that is on its way."""
    return not isinstance(decision, NoRoom) or (
        decision.outlook is Outlook.STARTING and not decision.reserves
    )


def _awaits_an_end(decision: Decision) -> TypeGuard[NoRoom]:
    return isinstance(decision, NoRoom) and (decision.outlook is Outlook.BUSY or decision.reserves)


def _told(waiting: Waiting, refusal: NoRoom) -> Waiting:
    is_news = waiting.is_reserving != refusal.reserves
    return replace(waiting, is_reserving=refusal.reserves) if is_news else waiting


def _with_hosts(queue: Sequence[Waiting], supplies: Mapping[UUID, Supply]) -> set[UUID]:
    """The others wait for a cloud. Without launches, they would seem to be content with the local fleet."""
    shapes = set()
    for shape, it in {it.shape: it for it in queue}.items():
        fleets = find_candidates(it.demand, shape[1], supplies[it.owner.project_id]).fleets
        if any(len(fleet.hosts) >= it.demand.nodes for fleet in fleets):
            shapes.add(shape)
    return {it.job_id for it in queue if it.shape in shapes}


def _ahead_of_requeued(queue: Sequence[Waiting], requeued: Sequence[Tenant]) -> Sequence[Waiting]:
    """Those go back to their places, and a snapshot does not say what they will ask for there."""
    rank = max((it.rank for it in requeued), default=None)
    return queue if rank is None else [it for it in queue if it.rank > rank]


def _effort_of(queue: Sequence[Waiting], projection: Projection) -> int:
    """Each shape costs a look at its project's hosts, three of which take as long as a tenant."""
    hosts = {it: sum(len(fleet.hosts) for fleet in own.fleets) for it, own in projection.supplies.items()}
    looks = {it.shape: hosts[it.owner.project_id] for it in queue}
    return len(queue) + len(projection.standing.tenants) + sum(looks.values()) // 3


def _next_minute(moment: datetime) -> datetime:
    """Jobs that end within one minute share a pass."""
    start = moment.replace(second=0, microsecond=0)
    return start if start == moment else start + _MINUTE
