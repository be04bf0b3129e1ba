"""Loads what a project could give, as far as the demands at hand can use it."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from uuid import UUID

from django.conf import settings

from backends.market import Market
from fleets.capacity import load_taken_ports
from fleets.cloud.market import load_market
from fleets.decisions.capacity import FleetCapacity
from fleets.decisions.volumes import VolumeFacts
from fleets.volumes.claims import load_volumes
from runs.decisions.candidates import Supply
from runs.decisions.demand import Demand
from runs.decisions.rounds import by_project
from runs.decisions.seats import Waiting
from runs.models import Job


def load_supplies(
    queue: Sequence[Waiting], fleets: Mapping[UUID, Sequence[FleetCapacity]], *, now: datetime
) -> dict[UUID, Supply]:
    """For each project in the queue."""
    return {
        it: load_supply(it, fleets[it], {each.shape: each.demand for each in own}.values(), now=now)
        for it, own in by_project(queue).items()
    }


def load_supply(
    project_id: UUID, fleets: Sequence[FleetCapacity], demands: Collection[Demand], *, now: datetime
) -> Supply:
    can_launch = settings.AUTOCREATE_FLEETS or any(fleet.growth for fleet in fleets)
    return Supply(
        fleets,
        load_market(project_id, now=now) if can_launch else Market(),
        _load_volumes(project_id, {name for demand in demands for name in demand.mounts.names}),
        settings.AUTOCREATE_FLEETS,
        load_taken_ports(project_id) if any(demand.port for demand in demands) else {},
    )


def _load_volumes(project_id: UUID, names: set[str]) -> dict[str, VolumeFacts]:
    """A volume counts as in use from the moment that an instance is launched for it."""
    if volumes := load_volumes(project_id, names):
        awaiting = Job.objects.filter(
            project_id=project_id, awaited__isnull=False, has_volumes=True, job_num=0
        )
        for demand, instance_id in awaiting.values_list("demand", "awaited_id"):
            volumes |= Demand.model_validate(demand).mounts.promised_to(instance_id, volumes)
    return volumes
