"""From a pending instance to its next launch, committed and not yet sent."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cache, partial

from django.conf import settings

from backends.calls import backend_of, calling
from backends.capabilities import ComputeGroups, Gateways, PlacementGroups
from backends.errors import BackendError, Fatal, OutOfTurn
from backends.market import Match
from backends.models import Account
from backends.offers import Hardware, Offer
from backends.protocol import Order, Reservation
from dstackd.core.changes import Conflict, atomic_changes
from dstackd.core.encryption import encrypt
from dstackd.core.ssh_keys import generate_key_pair
from fleets.cloud.clusters import Cluster, load_cluster
from fleets.cloud.failures import is_worth_repeating, kind_of, note_failure
from fleets.cloud.groups import can_fill_group
from fleets.cloud.market import load_market
from fleets.cloud.placement_groups import join_placement_group
from fleets.cloud.rentals import container_for
from fleets.cloud.steps import give_up
from fleets.decisions.terminations import Termination
from fleets.decisions.tries import (
    Failed,
    FailureKind,
    Try,
    decide_next_try,
    describe,
    explain_failures,
    explain_no_try,
)
from fleets.models import Fleet, FleetKind, Instance, Launch
from fleets.models.gateways import Gateway
from fleets.statuses import InstanceStatus


def open_next_launch(instance: Instance, cluster: Cluster, *, now: datetime) -> None:
    """Or record why that offer cannot be prepared, or give up if none is left. May raise `Throttled`."""
    failed = [
        Failed(
            launch.account_id, launch.offer, launch.fabric, FailureKind(launch.failure_kind), launch.failure
        )
        for launch in instance.launches.exclude(failure="").defer("ticket_data").order_by("created_at")
    ]
    if instance.fleet.kind == FleetKind.GATEWAY:
        _open_for_gateway(instance, cluster, failed, now)
        return
    wish = instance.fleet.terms.wish(instance.requested, near=cluster.place)
    if wish.nodes > 1 and not (cluster.first_id == instance.id and can_fill_group(instance, wish.nodes)):
        wish = replace(wish, nodes=1)  # No compute group, as it launches for itself alone.
    matches = load_market(instance.project_id, now=now).search(wish)
    account_of = cache(lambda account_id: Account.objects.get(id=account_id))

    def fabrics_of(match: Match, offer: Offer) -> Sequence[str | None]:
        return _fabrics_for(instance.fleet, cluster, account_of(match.account_id), match, offer)

    choice = decide_next_try(matches, failed, fabrics_of, limit=settings.MAX_OFFERS_TRIED)
    if choice is None:
        give_up(instance, Termination.NO_OFFERS, explain_no_try(matches, failed, cluster.fabric), now=now)
        return
    offer = replace(choice.offer, reservation=min(wish.reservations, default=None))
    prepare = partial(_prepare, choice=choice._replace(offer=offer), nodes=wish.nodes)
    _open(instance, account_of(choice.match.account_id), offer, prepare, cluster, failed, now)


def _fabrics_for(
    fleet: Fleet, cluster: Cluster, account: Account, match: Match, offer: Offer
) -> Sequence[str | None]:
    fabrics: Sequence[str] = ()
    with suppress(Fatal):  # The backend cannot be loaded. Its launch fails, and says so.
        if fleet.is_cluster and isinstance(backend := backend_of(account), PlacementGroups):
            fabrics = backend.fabrics_of(offer, match.listing.details, _reservation_for(match, offer))
    return [it for it in fabrics if cluster.fabric in ("", it)] if fabrics else [None]


def _reservation_for(match: Match, offer: Offer) -> Reservation | None:
    return next((it for it in match.reservations if it.zone == offer.availability_zone and it.has_room), None)


def _open_for_gateway(instance: Instance, cluster: Cluster, failed: Sequence[Failed], now: datetime) -> None:
    """Its backend picks the machine, so there is one try, and no offer but in name."""
    if failed:
        give_up(instance, Termination.NO_OFFERS, explain_failures(failed), now=now)
        return
    gateway = Gateway.objects.select_related("account").get(fleet=instance.fleet)
    wanted = gateway.configuration
    offer = Offer(wanted.backend, gateway.region, wanted.instance_type or "gateway", Hardware(1, 0, 0))

    def prepare(launch: Launch) -> None:
        keys = generate_key_pair("dstackd")
        with calling(gateway.account) as backend:
            assert isinstance(backend, Gateways)
            ticket = backend.prepare_gateway(
                launch.id,
                gateway.name,
                gateway.region,
                keys.public,
                instance_type=wanted.instance_type,
                is_public=wanted.public_ip,
                tags=wanted.tags,
                is_behind_balancer=gateway.is_balanced,
            )
        launch.ticket, launch.encrypted_key = ticket, encrypt(keys.private)

    _open(instance, gateway.account, offer, prepare, cluster, failed, now)


def _open(
    instance: Instance,
    account: Account,
    offer: Offer,
    prepare: Callable[[Launch], None],
    cluster: Cluster,
    failed: Sequence[Failed],
    now: datetime,
) -> None:
    launch = Launch(
        instance=instance,
        account=account,
        offer_data=Instance.dump_offer(offer),
        created_at=now,
        checked_at=now,
    )
    refusal = None
    try:
        prepare(launch)
    except OutOfTurn:
        raise
    except BackendError as error:  # Even if it is unsure: preparing makes nothing that costs money.
        refusal = error
    with atomic_changes() as changes:
        instance = _lock_if_unchanged(instance, account, cluster, failed)
        if refusal is None:
            changes.update(instance, offer_data=launch.offer_data, status_message="")
            count = f"{launch.group_size} times " if launch.group_size else ""
            price = f", at ${offer.price:g} an hour" if offer.price else ""
            changes.record(f"Launching {count}{describe(offer, launch.fabric)}{price}", instance)
            launch.save()
            return
        if not is_worth_repeating(changes, instance, refusal):
            note_failure(changes, instance, launch, kind_of(refusal), str(refusal), now=now)
            launch.closed_at = now
            launch.save()
            return
    raise refusal


def _prepare(launch: Launch, choice: Try, nodes: int) -> None:
    (match, offer, fabric), instance, fleet = choice, launch.instance, launch.instance.fleet
    if fabric is not None:
        launch.fabric = fabric
        launch.placement_group = join_placement_group(fleet, launch.account, offer.region, fabric)
    # A key of its own, so that no other machine at its address lets the server in.
    keys = generate_key_pair("dstackd")
    order = Order(
        launch.id,
        instance.name,
        offer,
        keys.public,
        tags={**fleet.terms.tags, **instance.requested.tags},
        details=match.listing.details,
        is_clustered=fleet.is_cluster,
        placement_group=str(launch.placement_group) if launch.placement_group else None,
        reservation=_reservation_for(match, offer),
        container=container_for(instance, offer),
    )
    with calling(launch.account) as backend:
        if match.listing.traits.group_sizes:
            assert isinstance(backend, ComputeGroups)
            launch.group_size, ticket = nodes, backend.prepare_group(order, nodes)
        else:
            ticket = backend.prepare(order)
    launch.ticket, launch.encrypted_key = ticket, encrypt(keys.private)


def _lock_if_unchanged(
    seen: Instance, account: Account, cluster: Cluster, failed: Sequence[Failed]
) -> Instance:
    """Locks can lapse, so whatever the choice rested on is checked again."""
    if (
        seen.fleet.is_cluster
        and load_cluster(Fleet.objects.locked().get(id=seen.fleet_id), seen.hold_id) != cluster
    ):
        raise Conflict(f"the cluster of instance {seen.id}")
    instance = Instance.objects.locked().get(id=seen.id)
    as_loaded = Account.objects.existing().filter(id=account.id, encrypted_config=account.encrypted_config)
    if (
        instance.status != InstanceStatus.PENDING
        or instance.launches.count() != len(failed)
        or not as_loaded.select_for_update(no_key=True).values_list("id")
    ):
        raise Conflict(f"instance {seen.id}")
    return instance
