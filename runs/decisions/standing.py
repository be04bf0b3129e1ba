"""Who holds what, and what each may have: the part of a pass's snapshot that is about people."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple
from uuid import UUID

from dstackd.core.specs.sharing import Discipline
from fleets.decisions.blocks import Blocks


class Owner(NamedTuple):
    project_id: UUID
    user_id: UUID | None = None  # None: the project as a whole.

    @property
    def project(self) -> "Owner":
        return Owner(self.project_id)


class Rank(NamedTuple):
    """The higher goes first, and may preempt a lower one that is not firm, which cannot preempt it back."""

    priority: int = 0
    is_firm: bool = True

    def may_preempt(self, other: "Rank") -> bool:
        return not other.is_firm and self > other


@dataclass(frozen=True)
class Limits:
    """An allowance. None is no limit."""

    whose: str = ""
    weight: float = 1
    max_gpus: Mapping[str, int] = field(default_factory=dict)
    max_instances: int | None = None
    max_active_runs: int | None = None
    money_left: float | None = None
    discipline: Discipline = Discipline.BACKFILL
    shares_fairly: bool = False
    may_borrow: bool = False

    @property
    def has_quota(self) -> bool:
        return bool(self.max_gpus) or {self.max_instances, self.max_active_runs, self.money_left} != {None}


class Tenant(NamedTuple):
    """A job that holds blocks, or an instance that is being launched."""

    run_id: UUID
    owner: Owner
    rank: Rank
    host_id: UUID
    blocks: Blocks
    gpu_name: str
    gpu_count: int
    price: float
    since: datetime
    ends_by: datetime | None = None
    is_service: bool = False
    is_leaving: bool = False
    is_requeued: bool = False


UNKNOWN_END = datetime.max.replace(tzinfo=UTC)

_NO_LIMITS = Limits()
_ANY_TIME = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True)
class Standing:
    now: datetime = _ANY_TIME
    limits: Mapping[Owner, Limits] = field(default_factory=dict)
    tenants: Sequence[Tenant] = ()
    gpu_hours: Mapping[Owner, float] = field(default_factory=dict)  # Each user's, decayed.

    def limits_of(self, owner: Owner) -> Limits:
        return self.limits.get(owner, _NO_LIMITS)
