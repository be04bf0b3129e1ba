"""From a pending instance to its next launch, committed and not yet sent."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial

from django.conf import settings

from backends.calls import backend_of, calling
from backends.capabilities import Gateways, PlacementGroups
from backends.errors import BackendError, OutOfTurn
from backends.market import Match
from backends.models import Account
from backends.offers import Hardware, Offer
from backends.protocol import Order
from dstackd.core.changes import Conflict, atomic_changes
from dstackd.core.encryption import encrypt
from dstackd.core.ssh_keys import generate_key_pair
from fleets.cloud.clusters import Cluster, join_placement_group, load_cluster, waiting_members
from fleets.cloud.failures import is_worth_repeating, kind_of, note_failure
from fleets.cloud.market import load_market
from fleets.decisions.terminations import Termination
from fleets.decisions.tries import Failed, FailureKind, decide_next_try, describe, explain_failures
from fleets.instances import begin_termination
from fleets.models import Fleet, FleetKind, Instance, Launch
from fleets.models.gateways import Gateway
from fleets.statuses import InstanceStatus


def open_next_launch(instance: Instance, cluster: Cluster, *, now: datetime) -> None:
    """Or record why that offer cannot be prepared, or give up if none is left. May raise `Throttled`."""
    failed = [
        Failed(launch.account_id, launch.offer, FailureKind(launch.failure_kind), launch.failure)
        for launch in instance.launches.exclude(failure="").defer("ticket_data").order_by("created_at")
    ]
    if instance.fleet.kind == FleetKind.GATEWAY:
        _open_for_gateway(instance, cluster, failed, now)
        return
    wish = instance.fleet.terms.wish(instance.requested, near=cluster.place)
    matches = load_market(instance.project_id, now=now).search(wish)
    choice = decide_next_try(matches, failed, limit=settings.MAX_OFFERS_TRIED)
    if choice is None:
        why = explain_failures(failed) if failed else f"No offer fits: {matches.why_none}."
        _give_up(instance, why, is_first=cluster.first_id == instance.id, now=now)
        return
    match, offer = choice
    offer = replace(offer, reservation=min(wish.reservations, default=None))
    account = Account.objects.get(id=match.account_id)
    prepare = partial(_prepare, match=match, offer=offer)
    _open(instance, account, offer, prepare, cluster, failed, now)


def _open_for_gateway(instance: Instance, cluster: Cluster, failed: Sequence[Failed], now: datetime) -> None:
    """Its backend picks the machine, so there is one try, and no offer but in name."""
    if failed:
        _give_up(instance, explain_failures(failed), is_first=False, now=now)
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
            changes.update(instance, offer_data=launch.offer_data)
            price = f", at ${offer.price:g} an hour" if offer.price else ""
            changes.record(f"Launching {describe(offer)}{price}", instance)
            launch.save()
            return
        if not is_worth_repeating(changes, instance, refusal):
            note_failure(changes, instance, launch, kind_of(refusal), str(refusal), now=now)
            launch.closed_at = now
            launch.save()
            return
    raise refusal


def _prepare(launch: Launch, match: Match, offer: Offer) -> None:
    instance, details = launch.instance, match.listing.details
    fleet, backend = instance.fleet, backend_of(launch.account)
    reserved = (it for it in match.reservations if it.zone == offer.availability_zone and it.has_room)
    reservation = next(reserved, None)
    if (
        fleet.is_cluster
        and isinstance(backend, PlacementGroups)
        and backend.fabrics_of(offer, details, reservation)
    ):
        launch.placement_group = join_placement_group(fleet, launch.account, offer.region)
    # A key of its own, so that no other machine at its address lets the server in.
    keys = generate_key_pair("dstackd")
    order = Order(
        launch.id,
        instance.name,
        offer,
        keys.public,
        tags={**fleet.terms.tags, **instance.requested.tags},
        details=details,
        is_clustered=fleet.is_cluster,
        placement_group=str(launch.placement_group) if launch.placement_group else None,
        reservation=reservation,
    )
    with calling(launch.account) as provider:
        ticket = provider.prepare(order)
    launch.ticket, launch.encrypted_key = ticket, encrypt(keys.private)


def _lock_if_unchanged(
    seen: Instance, account: Account, cluster: Cluster, failed: Sequence[Failed]
) -> Instance:
    """Locks can lapse, so whatever the choice rested on is checked again."""
    if seen.fleet.is_cluster and load_cluster(Fleet.objects.locked().get(id=seen.fleet_id)) != cluster:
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


def _give_up(seen: Instance, why: str, *, is_first: bool, now: datetime) -> None:
    with atomic_changes() as changes:
        waiting = waiting_members(Fleet.objects.locked().get(id=seen.fleet_id)) if is_first else []
        for instance in Instance.objects.filter(id=seen.id, status=InstanceStatus.PENDING).locked():
            begin_termination(changes, instance, Termination.NO_OFFERS, why, now=now)
            followed = f"The cluster's first instance, {instance}, got no machine. {why}"
            # One that wants something else may yet find it.
            for follower in (it for it in waiting if it != instance and it.requested == instance.requested):
                begin_termination(changes, follower, Termination.FIRST_FAILED, followed, now=now)
