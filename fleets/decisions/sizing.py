"""How a cloud fleet shrinks and grows by itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from uuid import UUID

from fleets.decisions.terminations import Termination
from fleets.specs.sizes import FleetNodes

TOP_UP_LADDER = tuple(timedelta(seconds=seconds) for seconds in (30, 60, 120, 300, 600))


@dataclass(frozen=True)
class Member:
    """An instance that is in service."""

    id: UUID
    number: int
    is_ready: bool = True
    is_held: bool = False
    idle_since: datetime | None = None  # None while it starts, has a job, or is held for one.
    idle_limit: timedelta | None = None
    mismatch: str | None = None
    has_trouble: bool = False
    is_cordoned: bool = False

    @property
    def retires_at(self) -> datetime | None:
        return (
            None if self.idle_since is None or self.idle_limit is None else self.idle_since + self.idle_limit
        )


def decide_retirements(
    members: Sequence[Member], nodes: FleetNodes, *, now: datetime
) -> dict[UUID, Termination]:
    """None goes that has a job or is held. The first are those of least use, then the highest numbers."""
    spare = [member for member in members if member.idle_since or not (member.is_ready or member.is_held)]
    spare.sort(key=lambda member: (not member.is_ready, member.has_trouble, member.number), reverse=True)
    retired = {member.id: Termination.MISMATCH for member in spare if member.mismatch}
    for member in (member for member in spare if member.id not in retired):
        left = [each for each in members if each.id not in retired]
        if nodes.max is not None and len(left) > nodes.max:
            retired[member.id] = Termination.OVER_MAX
        elif member.retires_at and member.retires_at <= now and not _is_needed(member, left, nodes.min):
            retired[member.id] = Termination.IDLE
    return retired


def _is_needed(member: Member, members: Sequence[Member], least: int) -> bool:
    """One that is still starting may never come up, so it counts no more than a cordoned one."""
    return not member.is_cordoned and sum(it.is_ready and not it.is_cordoned for it in members) <= least


def decide_missing(
    wanted: int, nodes: FleetNodes, *, in_service: int, leaving: int, cordoned: int = 0
) -> int:
    """Those that are leaving or cordoned are still billed, so they count towards `max`."""
    room = wanted if nodes.max is None else nodes.max - in_service - leaving
    return max(min(wanted - (in_service - cordoned), room), 0)


def pause_before_top_up(top_ups_in_a_row: int) -> timedelta:
    return TOP_UP_LADDER[min(top_ups_in_a_row, len(TOP_UP_LADDER) - 1)]
