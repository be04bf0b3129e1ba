"""Keeps a cloud cluster's instances together: one goes first, and the others follow it."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cache, partial
from uuid import UUID

from django.db.models import Exists, OuterRef, Q, QuerySet

from backends.calls import calling
from backends.capabilities import PlacementGroups
from backends.errors import BackendError
from backends.models import Account
from backends.offers import Place
from dstackd.core.changes import Changes, atomic_changes
from dstackd.core.nudges import Task
from dstackd.core.prepared import prepared
from fleets.models import Fleet, Instance, Launch, PlacementGroup
from fleets.models.machines import InstanceQuerySet
from fleets.statuses import InstanceStatus

DELETION_RETRY = timedelta(seconds=30)
HAS_OPEN_LAUNCH = Exists(Launch.objects.open().filter(instance=OuterRef("id")))

# The first two keep it false, and not NULL, where there is no offer or an older one.
_IS_CONTAINER = Q(offer_data__isnull=False, offer_data__has_key="is_container", offer_data__is_container=True)


@dataclass(frozen=True)
class Cluster:
    place: Place | None = None  # Once it has a machine.
    fabric: str = ""  # Once a machine of it is on one that has a name.
    first_id: UUID | None = None  # Until it has a place, the one instance that may look for one.

    def lets_launch(self, instance: Instance) -> bool:
        return self.first_id in (None, instance.id)


def load_cluster(fleet: Fleet, hold_id: UUID | None = None) -> Cluster:
    """As an instance of that hold sees it."""
    if not fleet.is_cluster:
        return Cluster()
    members = _members(fleet, hold_id).order_by("created_at", "number")
    for offer_data in members.exclude(status=InstanceStatus.PENDING).values_list("offer_data", flat=True)[:1]:
        woven = Launch.objects.open().filter(instance__in=members, failure="").exclude(fabric="")
        fabric = woven.order_by("created_at").values_list("fabric", flat=True).first()
        return Cluster(place=Instance.read_offer(offer_data).place, fabric=fabric or "")
    first = members.filter(HAS_OPEN_LAUNCH).only("id").first() or members.only("id").first()
    return Cluster(first_id=first.id if first else None)


def _members(fleet: Fleet, hold_id: UUID | None) -> InstanceQuerySet:
    """A container goes with its job, so it binds only its own hold. That is then a cluster by itself."""
    members = Instance.objects.in_service().filter(fleet=fleet)
    if hold_id is None:
        return members.exclude(_IS_CONTAINER)
    if members.filter(_IS_CONTAINER, HAS_OPEN_LAUNCH, hold_id=hold_id).exists():
        return members.filter(hold_id=hold_id)
    return members.filter(~_IS_CONTAINER | Q(hold_id=hold_id))


def followers_of(first: Instance, fleet: Fleet) -> list[Instance]:
    """Those who wait for it, and want the same. They are locked, as the fleet's row must be."""
    cluster_of = cache(partial(load_cluster, fleet))
    if cluster_of(first.hold_id).first_id != first.id:
        return []
    pending = fleet.instances.filter(status=InstanceStatus.PENDING).locked()
    alike = (it for it in pending if it != first and it.requested == first.requested)
    return [it for it in alike if cluster_of(it.hold_id).first_id == first.id]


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
            with atomic_changes() as changes:
                if retired.exclude(failure=str(error)).exists():
                    changes.record(f"Placement group {group} is not deleted yet. {error}", group.fleet)
                retired.update(due_at=now + DELETION_RETRY, failure=str(error))
        else:
            with atomic_changes() as changes:
                if retired.delete()[0]:
                    changes.record(f"Placement group {group} is deleted", group.fleet)
