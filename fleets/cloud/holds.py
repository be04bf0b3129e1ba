"""Instances that are kept for one owner until all that it needs are up."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from uuid import UUID, uuid4

from backends.offers import Offer
from dstackd.core.changes import Changes, Conflict
from dstackd.core.models import Subject
from dstackd.core.nudges import Task
from fleets.cloud.rentals import Rental, seal
from fleets.cloud.steps import add_cloud_instances
from fleets.decisions.capacity import FleetCapacity
from fleets.decisions.requisitions import OPEN_FLEET, Requisition
from fleets.decisions.terminations import Termination
from fleets.instances import begin_termination, is_container
from fleets.models import Fleet, FleetKind, Instance
from fleets.specs.fleet import FleetSpec
from fleets.statuses import FleetStatus, InstanceStatus
from fleets.volumes.mounting import mount_volumes


@dataclass(frozen=True)
class Hold:
    owner: Subject
    project_id: UUID
    fleet: FleetCapacity
    existing_ids: Sequence[UUID]
    new_count: int
    requisition: Requisition
    expected: Offer
    blocks: int | None  # Of each instance. None: all.
    rentals: Sequence[Rental] = ()  # One for each new instance, if they may be containers.


def hold_instances(changes: Changes, holds: Sequence[Hold], *, now: datetime) -> list[list[Instance]]:
    """Return each hold's instances. Raises `Conflict` if a fleet or an instance is not as it was loaded."""
    if not holds:
        return []
    fleets = Fleet.objects.locked().in_bulk({hold.fleet.id for hold in holds})
    existing = Instance.objects.locked().in_bulk([known for hold in holds for known in hold.existing_ids])
    held = [[_keep(changes, existing[known], hold) for known in hold.existing_ids] for hold in holds]
    by_fleet: defaultdict[Fleet, list[int]] = defaultdict(list)
    for position, hold in enumerate(holds):
        fleet = _create_fleet(changes, hold, now) if hold.fleet.is_imagined else fleets[hold.fleet.id]
        by_fleet[fleet] += [position] * hold.new_count
    for fleet, positions in by_fleet.items():
        _check_room(fleet, holds[positions[0]].fleet, len(positions))
        wanted = [(holds[position].requisition, holds[position].expected) for position in positions]
        added = add_cloud_instances(changes, fleet, wanted, now=now)
        for position, instance in zip(positions, added, strict=True):
            held[position].append(_keep(changes, instance, holds[position]))
        changes.update(fleet, due_at=now)  # From now on it is looked after, whatever nudge is lost.
    mounted = []
    for hold, instances in zip(holds, held, strict=True):
        mounted += _bind_together(changes, hold, instances[len(hold.existing_ids) :])
    mount_volumes(changes, mounted, now=now)
    return held


def let_go(changes: Changes, instance_ids: Collection[UUID], owner_id: UUID, *, now: datetime) -> None:
    """Those that have a host stay for others, until they have been idle for too long."""
    if not instance_ids:
        return
    for instance in Instance.objects.filter(id__in=instance_ids, held_for=owner_id).locked():
        changes.update(instance, held_for=None)
        is_pending = instance.status == InstanceStatus.PENDING and instance.requested.is_for_a_run
        if is_pending or (is_container(instance) and not instance.termination_reason):
            begin_termination(changes, instance, Termination.NO_LONGER_AWAITED, now=now)
        changes.nudge(Task.PROCESS_FLEET, instance.fleet_id)
        changes.nudge(Task.PROCESS_DOMAIN, instance.project_id)


def _keep(changes: Changes, instance: Instance, hold: Hold) -> Instance:
    is_taken = instance.held_for or instance.status == InstanceStatus.BUSY
    if is_taken or instance.termination_reason or instance.cordoned_at:
        raise Conflict(f"instance {instance.id}")
    changes.update(instance, held_for=hold.owner.id, held_blocks=hold.blocks)
    changes.record("Instance is held for a run", instance, hold.owner)
    return instance


def _bind_together(changes: Changes, hold: Hold, added: Sequence[Instance]) -> list[tuple[UUID, Instance]]:
    """Return the volumes that each may mount."""
    hold_id = uuid4()
    for rank, instance in enumerate(added, len(hold.existing_ids)):
        changes.update(instance, hold_id=hold_id, hold_rank=rank)
    mounted = []
    for instance, rental in zip(added, hold.rentals, strict=False):
        changes.update(instance, encrypted_rental=seal(rental))
        mounted += [(mount.volume_id, instance) for mount in rental.mounts]
    return mounted


def _check_room(fleet: Fleet, seen: FleetCapacity, count: int) -> None:
    if seen.is_imagined:
        return
    assert seen.growth is not None
    most = fleet.terms.nodes.max
    if (
        fleet.status != FleetStatus.ACTIVE
        or fleet.terms != seen.growth.terms
        or (most is not None and fleet.instances.existing().count() + count > most)
    ):
        raise Conflict(f"fleet {fleet.id}")


def _create_fleet(changes: Changes, hold: Hold, now: datetime) -> Fleet:
    is_cluster = hold.new_count > 1
    fleet = Fleet(
        project_id=hold.project_id,
        kind=FleetKind.CLOUD,
        is_cluster=is_cluster,
        is_autocreated=True,
        created_at=now,
    )
    fleet.name = f"{hold.owner.name[:32]}-{fleet.id.hex[:8]}"
    configuration = OPEN_FLEET | {"name": fleet.name, "placement": "cluster" if is_cluster else None}
    spec = FleetSpec.model_validate({"configuration": configuration, "profile": {}, "autocreated": True})
    fleet.spec = spec.model_dump(mode="json")
    changes.record("Fleet created for a run", changes.create(fleet), hold.owner)
    return fleet
