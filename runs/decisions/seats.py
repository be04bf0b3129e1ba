"""What goes into a scheduling pass, and what comes out."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import Enum, auto
from uuid import UUID

from backends.offers import Offer
from fleets.decisions.blocks import Blocks
from fleets.decisions.capacity import FleetCapacity, Host
from fleets.decisions.requisitions import Requisition
from fleets.decisions.volumes import VolumeFacts
from runs.decisions.demand import Asker, Demand
from runs.decisions.standing import Owner, Rank
from runs.statuses import JobReason

SOON_WITHIN = timedelta(minutes=10)

Shape = tuple[str, Asker]

_NOBODY, _USUAL_RANK = Owner(UUID(int=0)), Rank()


@dataclass(frozen=True)
class Waiting:
    """A replica that needs room, named by its master job."""

    job_id: UUID
    shape: Shape
    demand: Demand
    is_paused: bool = False  # Its last launch failed, and the next is not due yet.
    run_id: UUID | None = None
    name: str = ""  # Its run's.
    owner: Owner = _NOBODY
    rank: Rank = _USUAL_RANK
    time_limit: timedelta | None = None
    may_wait: bool = False  # Else it fails unless it gets room now.
    is_reserving: bool = False
    borrows: bool = False  # It asks for other projects' idle quota.

    @property
    def lane(self) -> Hashable:
        """The pass treats replicas of one lane alike."""
        return self.shape, self.is_paused, self.owner, self.rank, self.time_limit, self.may_wait, self.borrows

    def ends_by(self, start: datetime) -> datetime | None:
        return None if self.time_limit is None else start + self.time_limit


@dataclass(frozen=True)
class Seat:
    host: Host
    blocks: Blocks
    port: int | None = None  # Where a service is to listen.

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
    volumes: Sequence[Sequence[VolumeFacts]] = ()  # For each node, one for each mount.

    def volumes_of(self, job_num: int) -> Sequence[VolumeFacts]:
        return self.volumes[job_num] if self.volumes else ()


@dataclass(frozen=True)
class Launching:
    """The replica is to hold these hosts, and as many new instances as it lacks."""

    fleet: FleetCapacity
    seats: tuple[Seat, ...]
    requisition: Requisition
    expected: Offer
    blocks: int | None = None  # That it takes of each. None: all.
    mountable: Mapping[str, VolumeFacts] = field(default_factory=dict)  # By name, should they be containers.
    gpu_name: str = ""  # These two are what each node is expected to get.
    gpu_count: int = 0


class Outlook(Enum):
    HOPELESS = auto()  # It fails even if it may wait.
    NOTHING_FITS = auto()
    BUSY = auto()
    # With these two it waits even if it may not: what it needs is on its way.
    SOON = auto()  # For up to `SOON_WITHIN`, as a provider may be stuck.
    STARTING = auto()  # Instances have a time limit of their own, and so have preempted runs.


@dataclass(frozen=True)
class NoRoom:
    why: str
    outlook: Outlook
    reason: JobReason = JobReason.NO_CAPACITY
    detail: str = ""  # It changes more often than `why`, so only the front of the queue is told.
    is_over_quota: bool = False
    reserves: bool = False
    victims: tuple[UUID, ...] = ()  # The runs to preempt for it.
    borrowers: frozenset[UUID] = frozenset()  # Those that it does not outrank. They give a quota back.

    @property
    def message(self) -> str:
        return f"{self.why}. {self.detail}" if self.detail else self.why


Decision = Placed | Launching | NoRoom
