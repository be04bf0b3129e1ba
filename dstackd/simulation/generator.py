"""A made-up workload for one cluster that several projects share. The same recipe gives the same jobs."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from math import log
from random import Random
from typing import NamedTuple
from uuid import UUID

from backends.offers import Gpu, Hardware, Offer
from backends.resources import GpuVendor
from backends.types import BackendType
from dstackd.simulation.workload import Submission, Workload
from fleets.decisions.capacity import FleetCapacity, Host
from runs.decisions.demand import Asker, Demand
from runs.decisions.seats import Waiting
from runs.decisions.standing import Owner, Rank

START = datetime(2025, 1, 1, tzinfo=UTC)
WARM_UP = 0.1  # The part of the days in which the empty cluster fills. It is not measured.
LONGEST_HOURS = 24
OVERSTATED_BY = (1.2, 3)
ROUND_HOURS = (1, 2, 4, 8, 12, 24, 48, 72)  # What people write for `max_duration`.
STOP_DURATION = timedelta(minutes=5)

_H100 = Gpu(GpuVendor.NVIDIA, "H100", 80 * 1024)


@dataclass(frozen=True)
class Recipe:
    seed: int
    hosts: int
    gpus: int  # Of each host.
    price: float  # In dollars for a GPU and hour.
    load: float  # The GPU-hours that are submitted, over those that there are.
    days: float
    projects: int
    skew: float  # The first project submits this many times as much as each other one.
    users: int  # In each project.
    preemptible: float  # The share of the jobs.


class _Size(NamedTuple):
    gpus: int  # On each node.
    nodes: int
    frequency: float
    median_hours: float


def generate(recipe: Recipe) -> Workload:
    random, span = Random(recipe.seed), timedelta(days=recipe.days)
    parts = [recipe.skew, *[1.0] * (recipe.projects - 1)]
    gpu_hours = recipe.load * recipe.hosts * recipe.gpus * recipe.days * 24
    names: dict[Owner, str] = {}
    submissions: list[Submission] = []
    for number, part in enumerate(parts, 1):
        project, name = Owner(UUID(int=number)), f"p{number}"
        users = {
            Owner(project.project_id, UUID(int=it)): f"{name}/u{it}" for it in range(1, recipe.users + 1)
        }
        names |= {project: name, **users}
        for demand, hours in _draw_work(recipe, random, gpu_hours * part / sum(parts)):
            stated = hours * random.uniform(*OVERSTATED_BY)
            waiting = Waiting(
                job_id := UUID(int=len(submissions) + 1),
                (demand.shape, Asker(name, may_use_local=False)),
                demand,
                run_id=job_id,
                owner=random.choice(list(users)),
                rank=Rank(is_firm=random.random() >= recipe.preemptible),
                time_limit=timedelta(hours=next(it for it in ROUND_HOURS if it >= stated)) + STOP_DURATION,
                may_wait=True,
            )
            submitted_at = START + span * random.random()
            submissions.append(Submission(waiting, submitted_at, timedelta(hours=hours), STOP_DURATION))
    submissions.sort(key=lambda it: it.submitted_at)
    fleets = dict.fromkeys((owner.project_id for owner in names), (_cluster(recipe),))
    return Workload(submissions, fleets, names, START + span * WARM_UP, START + span)


def _draw_work(recipe: Recipe, random: Random, gpu_hours: float) -> Iterator[tuple[Demand, float]]:
    """Jobs and their hours. The last is cut short, so that the load is exact with every seed."""
    sizes = [_Size(1, 1, 70, 2), _Size(recipe.gpus, 1, 25, 3), _Size(recipe.gpus, min(4, recipe.hosts), 5, 4)]
    demands = {it: Demand.model_validate({"resources": {"gpu": it.gpus}, "nodes": it.nodes}) for it in sizes}
    while gpu_hours > 0:
        (size,) = random.choices(sizes, [it.frequency for it in sizes])
        hours, gpus = (
            min(random.lognormvariate(log(size.median_hours), 1), LONGEST_HOURS),
            size.gpus * size.nodes,
        )
        yield demands[size], min(hours, gpu_hours / gpus)
        gpu_hours -= hours * gpus


def _cluster(recipe: Recipe) -> FleetCapacity:
    gpus = recipe.gpus
    hardware = Hardware(16 * gpus, 128 * 1024 * gpus, 2**20, (_H100,) * gpus)
    offer = Offer(BackendType.REMOTE, "", "", hardware, recipe.price * gpus)
    hosts = tuple(
        Host(UUID(int=number + 1), f"cluster-{number}", number, "", offer, gpus, tuple(range(gpus)))
        for number in range(recipe.hosts)
    )
    return FleetCapacity(UUID(int=1), "cluster", hosts, is_cluster=True)
