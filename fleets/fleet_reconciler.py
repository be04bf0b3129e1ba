"""A fleet's loop: it keeps a cloud fleet at its size, and ends a deleted one."""

from datetime import datetime
from uuid import UUID

from django.db.models import QuerySet

from dstackd.core.alarms import nudge_at
from dstackd.core.changes import atomic_changes
from dstackd.core.nudges import Task
from dstackd.core.prepared import prepared
from fleets.cloud.placement_groups import retire_unused_groups
from fleets.cloud.upkeep import keep_up
from fleets.models import Fleet, FleetKind
from fleets.statuses import FleetStatus


@prepared
def due_fleet_ids(now: datetime) -> QuerySet[Fleet, UUID]:
    return Fleet.objects.filter(due_at__lte=now).values_list("id", flat=True)


def reconcile_fleet(fleet_id: UUID, *, now: datetime) -> None:
    """A terminating fleet stays due until its last instance is gone."""
    due_at = None
    with atomic_changes() as changes:
        for fleet in Fleet.objects.existing().filter(id=fleet_id).locked():
            # Read first: once there is none, no group can be left in use.
            existed = fleet.instances.existing().exists()
            if fleet.kind == FleetKind.CLOUD:
                retire_unused_groups(changes, fleet, now=now)
            if fleet.kind == FleetKind.CLOUD and fleet.status == FleetStatus.ACTIVE:
                due_at = keep_up(changes, fleet, now=now)
                changes.update(fleet, due_at=due_at)
            if fleet.status == FleetStatus.TERMINATING and not existed:
                changes.transition(fleet, FleetStatus.TERMINATED, due_at=None)
    if due_at is not None:
        nudge_at(Task.PROCESS_FLEET, fleet_id, due_at)
