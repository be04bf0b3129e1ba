"""Gives a gateway a key to one replica, and takes it away. A host that hangs holds up no other."""

from datetime import datetime, timedelta
from uuid import UUID

from django.db.models import Q, QuerySet

from dstackd.core.changes import atomic_changes
from dstackd.core.encryption import decrypt, encrypt
from dstackd.core.nudges import Task
from dstackd.core.prepared import prepared
from dstackd.core.ssh_keys import generate_key_pair
from dstackd.core.text import storable
from fleets.gateways.observations import note_departure
from fleets.gateways.plans import host_port
from fleets.link.channel import HostError
from fleets.models import Instance
from fleets.models.gateways import REPLICA_IS_GONE, Gateway, Upstream

REVOKING_PAUSE = timedelta(minutes=1)

# A cloud machine may get another address or port, and its provider's jump host may be made anew.
_MAY_HAVE_MOVED = Q(allocation__instance__requisition__isnull=False) & ~Q(problem="")
_NEEDS_KEY = Q(is_wanted=True, has_failed=False, gateway__is_deleting=False) & (
    Q(hops__isnull=True) | _MAY_HAVE_MOVED
)
_IS_OVER = Q(has_left=True) | Q(is_wanted=False, gateway__is_deleting=True) | REPLICA_IS_GONE


@prepared
def due_upstream_ids(now: datetime) -> QuerySet[Upstream, UUID]:
    due = Upstream.objects.filter(_NEEDS_KEY | _IS_OVER).exclude(retry_at__gt=now)
    return due.values_list("pk", flat=True)


def reconcile_upstream(allocation_id: UUID, *, now: datetime) -> None:
    own = Upstream.objects.filter(pk=allocation_id).select_related("allocation__instance")
    for upstream in own.filter(_NEEDS_KEY):
        _admit(upstream, upstream.allocation.instance)
    for upstream in own.filter(_IS_OVER):
        _dismiss(upstream, upstream.allocation.instance, now)
        if not upstream.has_left:  # Only now, as its owner then gives up the port.
            note_departure(upstream)


def _admit(upstream: Upstream, instance: Instance) -> None:
    port = host_port(upstream.allocation)
    if instance.local_machine_id is not None:
        why = "A gateway cannot reach the local fleet. Set `gateway: false`, or use another fleet."
        _fail(upstream, why)
    elif port is None:
        _fail(upstream, "The replica's container has no published port for the gateway.")
    elif instance.encrypted_route:
        _open_way(upstream, instance, port)


def _open_way(upstream: Upstream, instance: Instance, port: int) -> None:
    from fleets.gateways.grants import grant, imposed_key  # It loads asyncssh, which takes long.

    own = Upstream.objects.filter(pk=upstream.pk)
    if key := imposed_key(instance):
        own.update(encrypted_key=encrypt(key))
    else:
        own.filter(encrypted_key="").update(encrypted_key=encrypt(generate_key_pair("dstackd").private))
        key = decrypt(own.values_list("encrypted_key", flat=True).get())
    try:
        hops = grant(instance, upstream.pk, key, port)
    except HostError as error:
        why = f"The gateway's key cannot be put on instance '{instance}'. {error}"
        own.filter(hops__isnull=True).update(problem=storable(why))
        return
    if _shares_network(instance, upstream.gateway):  # Port 22 of its public address may be narrowed.
        hops[-1]["hostname"] = instance.internal_address
    if hops != upstream.hops:  # Otherwise its failure has another cause, and goes on being counted.
        with atomic_changes() as changes:
            own.update(hops=hops, problem="", failing_for=timedelta())
            changes.nudge(Task.PROCESS_GATEWAY, upstream.gateway_id)


def _shares_network(instance: Instance, gateway: Gateway) -> bool:
    launches = instance.launches.open()
    return launches.filter(account_id=gateway.account_id, offer_data__region=gateway.region).exists()


def _fail(upstream: Upstream, why: str) -> None:
    with atomic_changes() as changes:
        Upstream.objects.filter(pk=upstream.pk).update(problem=why, has_failed=True)
        changes.nudge(Task.PROCESS_RUN, upstream.owner_id)


def _dismiss(upstream: Upstream, instance: Instance, now: datetime) -> None:
    own = Upstream.objects.filter(pk=upstream.pk)
    if upstream.encrypted_key and instance.encrypted_route:
        from fleets.gateways.grants import revoke

        try:
            revoke(instance, upstream.pk)
        except HostError:
            own.update(retry_at=now + REVOKING_PAUSE)
            return
    own.delete()
