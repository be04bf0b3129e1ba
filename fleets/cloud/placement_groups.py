"""A cluster's placement group: made for its first machine, and deleted after its last."""

from datetime import datetime, timedelta
from uuid import UUID

from django.db.models import Exists, OuterRef, QuerySet

from backends.calls import calling
from backends.capabilities import PlacementGroups
from backends.errors import BackendError
from backends.models import Account
from dstackd.core.changes import Changes, atomic_changes
from dstackd.core.nudges import Task
from dstackd.core.prepared import prepared
from dstackd.core.text import storable
from fleets.models import Fleet, Launch, PlacementGroup
from fleets.statuses import InstanceStatus

DELETION_RETRY = timedelta(seconds=30)


def join_placement_group(fleet: Fleet, account: Account, region: str, fabric: str) -> PlacementGroup:
    """Find the cluster's group in that region and on that fabric, or make it. Raises `BackendError`."""
    with atomic_changes() as changes:
        Fleet.objects.locked().get(id=fleet.id)
        place = {"fleet": fleet, "account": account, "region": region, "fabric": fabric}
        group = PlacementGroup.objects.filter(**place, due_at=None).first()
        if group is None:
            group = PlacementGroup.objects.create(**place)
            on_fabric = f", on {fabric}" if fabric else ""
            changes.record(f"Placement group {group} is created in {account} {region}{on_fabric}", fleet)
    if not group.launches.exclude(machine_id="").exists():
        with calling(account) as backend:
            assert isinstance(backend, PlacementGroups)
            backend.create_placement_group(region, fabric, str(group), group.id)
    return group


def retire_unused_groups(changes: Changes, fleet: Fleet, *, now: datetime) -> None:
    """The fleet's row must be locked. An instance that has no machine may be about to join a group."""
    in_use = Exists(Launch.objects.open().filter(placement_group=OuterRef("id")))
    unused = list(fleet.placement_groups.filter(~in_use, due_at=None).values_list("id", flat=True))
    unsettled = fleet.instances.filter(status__in=[InstanceStatus.PENDING, InstanceStatus.TERMINATING])
    if unused and not unsettled.exists():
        PlacementGroup.objects.filter(id__in=unused).update(due_at=now)
        for group_id in unused:
            changes.nudge(Task.PROCESS_PLACEMENT_GROUP, group_id)


@prepared
def due_group_ids(now: datetime) -> QuerySet[PlacementGroup, UUID]:
    return PlacementGroup.objects.filter(due_at__lte=now).values_list("id", flat=True)


def reconcile_placement_group(group_id: UUID, *, now: datetime) -> None:
    retired = PlacementGroup.objects.filter(id=group_id, due_at__isnull=False)
    for group in retired.select_related("account", "fleet"):
        try:
            with calling(group.account) as backend:
                assert isinstance(backend, PlacementGroups)
                backend.delete_placement_group(group.region, str(group))
        except BackendError as error:
            failure = storable(str(error))
            with atomic_changes() as changes:
                if retired.exclude(failure=failure).exists():
                    changes.record(f"Placement group {group} is not deleted yet. {error}", group.fleet)
                retired.update(due_at=now + DELETION_RETRY, failure=failure)
        else:
            with atomic_changes() as changes:
                if retired.delete()[0]:
                    changes.record(f"Placement group {group} is deleted", group.fleet)
