"""Keeps a cloud cluster's instances together: one goes first, and the others follow it."""

from dataclasses import dataclass
from functools import cache, partial
from uuid import UUID

from django.db.models import Exists, OuterRef, Q

from backends.offers import Place
from fleets.models import Fleet, Instance, Launch
from fleets.models.machines import InstanceQuerySet
from fleets.statuses import InstanceStatus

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
