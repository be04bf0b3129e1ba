"""What the database says of the things in the clouds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from uuid import UUID

from django.db.models import BooleanField, ExpressionWrapper, Q

from backends.models import Account
from backends.offers import Offer
from backends.protocol import Resource
from backends.stock import load_stalls
from fleets.decisions.audit import Books, Entry, decide_price
from fleets.models import Launch
from fleets.models.gateways import Gateway
from fleets.models.volumes import Volume
from fleets.statuses import VolumeStatus


@dataclass(frozen=True)
class Sighting:
    """An orphan as it was just listed."""

    resource: Resource
    origin_id: UUID | None  # The account that made it, if the database remembers.
    price: float | None


def load_books(*, closed_since: datetime | None = None, about: Resource | None = None) -> Books:
    """`closed_since` adds the launches that have closed since. `about` leaves out what cannot own it."""
    launches, volumes = Launch.objects.open(), Volume.objects.existing()
    if closed_since is not None:
        launches |= Launch.objects.filter(closed_at__gte=closed_since)
    if about is not None:
        launches = launches.filter(Q(id=about.token) | Q(machine_id=about.id))
        volumes = volumes.filter(Q(id=about.token) | Q(disk_id=about.id))
    is_open = ExpressionWrapper(Q(closed_at=None), BooleanField())
    is_active = ExpressionWrapper(Q(status=VolumeStatus.ACTIVE, is_deleting=False), BooleanField())
    launch_rows = launches.values_list("id", "account", "offer_data__region", "machine_id", is_open)
    volume_rows = volumes.values_list("id", "account", "region", "disk_id", is_active)
    gateways = Gateway.objects.existing()
    if closed_since is not None:
        gateways |= Gateway.objects.filter(deleted_at__gte=closed_since)
    return Books(
        [Entry(*row) for row in launch_rows],
        [Entry(*row) for row in volume_rows],
        set(gateways.values_list("id", flat=True)),
    )


def trace(account: Account, orphans: Sequence[Resource]) -> list[Sighting]:
    """Find out where each came from, and what it costs."""
    tokens = {orphan.token for orphan in orphans if orphan.token}
    launches = Launch.objects.filter(id__in=tokens).only("account", "offer_data", "group_size")
    launched: dict[UUID | None, Offer] = {launch.id: _as_billed(launch) for launch in launches}
    origins: dict[UUID | None, UUID] = {launch.id: launch.account_id for launch in launches}
    origins.update(Volume.objects.filter(id__in=tokens).values_list("id", "account"))
    origins.update(Gateway.objects.filter(id__in=tokens).values_list("id", "account"))
    offers = _offers_of(account, {orphan.instance_type for orphan in orphans if orphan.instance_type})
    return [
        Sighting(it, origins.get(it.token), decide_price(it, launched.get(it.token), offers))
        for it in orphans
    ]


def _as_billed(launch: Launch) -> Offer:
    return replace(launch.offer, price=launch.offer.price * (launch.group_size or 1))


def _offers_of(account: Account, instance_types: set[str]) -> list[Offer]:
    stalls = load_stalls(account.project_id) if instance_types else []
    listings = (it for stall in stalls if stall.account_id == account.id for it in stall.shelf.listings)
    return [listing.offer for listing in listings if listing.offer.instance_type in instance_types]
