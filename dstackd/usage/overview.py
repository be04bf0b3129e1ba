"""How the projects stand right now: their GPUs, their queues, and what they spend."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple
from uuid import UUID

from django.db.models import Count, Exists, OuterRef, Q, QuerySet, Sum

from dstackd.core.models import Project
from dstackd.usage.metering import gpu_type
from fleets.capacity import taken_blocks
from fleets.decisions.blocks import Layout
from fleets.models import BlockClaim, Instance
from fleets.models.volumes import Volume
from fleets.statuses import READY_STATUSES, Health, InstanceStatus
from runs.models import Job, Run
from runs.statuses import JobStatus, RunStatus

UNKNOWN_GPU = "unknown"

_READ = (
    *("name", "project_id", "status", "offer_data", "total_blocks"),
    *("unreachable", "health", "problems", "had_gpus", "requested_blocks"),
    *("cordoned_at", "cordon_reason", "has_drain", "termination_reason"),
)


class Level(NamedTuple):
    """Readings store these by position, so a new field goes last."""

    busy: float = 0
    idle: float = 0
    changing: float = 0  # Their machine is starting or leaving.
    down: float = 0
    queued: float = 0  # Runs.
    spend: float = 0  # In dollars an hour.
    cordoned: float = 0  # They would be idle otherwise.


@dataclass
class Overview:
    levels: defaultdict[UUID, defaultdict[str, float]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(int))
    )
    gpus_by_type: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    down_hosts: list[Instance] = field(default_factory=list)
    cordoned_hosts: list[Instance] = field(default_factory=list)  # Unless they are down too.

    @property
    def by_project(self) -> dict[UUID, Level]:
        return {project_id: Level(**level) for project_id, level in self.levels.items()}

    @property
    def total(self) -> Level:
        return Level(*map(sum, zip(*self.by_project.values(), strict=True)))


def load_overview(projects: QuerySet[Project]) -> Overview:
    overview = Overview()
    taken = taken_blocks(BlockClaim.objects.filter(within(projects, "instance__project_id")))
    # A pending cloud instance has no machine yet.
    machines = Instance.objects.existing().exclude(status=InstanceStatus.PENDING, requisition__isnull=False)
    for instance in machines.filter(within(projects), offer_data__isnull=False).only(*_READ):
        _count_machine(overview, instance, taken[instance.id])
    volumes = Volume.objects.existing().filter(within(projects), price__isnull=False)
    for project_id, price in volumes.values_list("project_id").annotate(Sum("price")):
        overview.levels[project_id]["spend"] += price
    for project_id, count in queued_runs(projects).values_list("project_id").annotate(Count("id")):
        overview.levels[project_id]["queued"] = count
    return overview


def queued_runs(projects: QuerySet[Project]) -> QuerySet[Run]:
    """Those with a job that has no machine yet, and those that wait to be retried."""
    waiting = Job.objects.filter(status=JobStatus.SUBMITTED).values("run_id")
    is_queued = Q(id__in=waiting) | Q(status=RunStatus.PENDING, retry_count__gt=0)
    return Run.objects.unfinished().filter(is_queued, within(projects))


def within(projects: QuerySet[Project], column: str = "project_id") -> Exists:
    """Given an `IN`, SQLite would read all that the projects ever had, and not the index of live rows."""
    return Exists(projects.filter(id=OuterRef(column)))


def _count_machine(overview: Overview, instance: Instance, taken: Collection[int]) -> None:
    gpus = instance.offer_data["hardware"]["gpus"]
    states = _gpu_states(instance, len(gpus), taken)
    level, kind = overview.levels[instance.project_id], gpu_type(gpus) or UNKNOWN_GPU
    level["spend"] += instance.hourly_price
    for state, count in states.items():
        level[state] += count
        overview.gpus_by_type[kind][state] += count
    if _is_down(instance):
        overview.down_hosts.append(instance)
    elif instance.cordon_state:
        overview.cordoned_hosts.append(instance)


def _gpu_states(instance: Instance, gpus: int, taken: Collection[int]) -> Counter[str]:
    """A job keeps its GPUs on an unhealthy host. On an unreachable one, nothing is known of it."""
    if instance.status not in READY_STATUSES:
        return +Counter(changing=gpus)
    busy = 0 if instance.unreachable else _gpus_in(instance, gpus, taken)
    states = Counter(busy=busy, down=max(instance.had_gpus - gpus, 0))
    states["down" if _is_down(instance) else "cordoned" if instance.cordon_state else "idle"] += gpus - busy
    return +states


def _gpus_in(instance: Instance, gpus: int, blocks: Collection[int]) -> int:
    total = instance.total_blocks or 1
    if gpus % total == 0:  # As nearly always, and then the offer need not be parsed.
        return gpus // total * len(blocks)
    assert instance.offer is not None
    return len(Layout(instance.offer.hardware, total).gpu_positions(blocks))


def _is_down(instance: Instance) -> bool:
    return instance.status in READY_STATUSES and (instance.unreachable or instance.health == Health.FAILURE)
