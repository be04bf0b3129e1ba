"""Steps in a cloud instance's life. Each takes a row that its caller has locked."""

from collections.abc import Sequence
from datetime import datetime
from functools import cache, partial

from backends.errors import Fatal
from backends.offers import Offer
from backends.protocol import Loss, Machine
from dstackd.core.changes import Changes, atomic_changes
from dstackd.core.encryption import decrypt, encrypt
from dstackd.core.nudges import Task
from dstackd.core.text import storable
from fleets.cloud.clusters import followers_of, load_cluster
from fleets.decisions.blocks import decide_total_blocks
from fleets.decisions.requisitions import Requisition
from fleets.decisions.terminations import Termination
from fleets.instances import add_instances, ask_provider, begin_termination, give_up_workloads, wake_holder
from fleets.link.leases import revoke_lease
from fleets.models import Fleet, Instance, Launch
from fleets.ssh.hosts import Login, Route
from fleets.ssh.keys import read_private_key
from fleets.statuses import Ending, InstanceStatus


def add_cloud_instances(
    changes: Changes,
    fleet: Fleet,
    requisitions: Sequence[tuple[Requisition, Offer | None]],
    *,
    now: datetime,
) -> list[Instance]:
    """Each comes with the offer that it is expected to get. The fleet's row must be locked."""
    fields = [
        {
            "requisition": requisition.model_dump(mode="json", exclude_defaults=not requisition.is_for_a_run),
            "offer_data": expected and Instance.dump_offer(expected),
            "requested_blocks": fleet.terms.blocks,
            "machine_due_at": now,
        }
        for requisition, expected in requisitions
    ]
    if fields:
        fleet.instances.hide_failed()
    instances = add_instances(changes, fleet, fields)
    for instance in instances:
        changes.nudge(Task.PROCESS_MACHINE, instance.id)
    return instances


def has_moved(instance: Instance, launch: Launch, machine: Machine) -> bool:
    """A container that restarts may keep its address, and get another port."""
    if machine.hostname is None:
        return False
    return not instance.encrypted_route or instance.route != _route_to(launch, machine)


def _route_to(launch: Launch, machine: Machine) -> Route:
    assert machine.hostname is not None
    key = read_private_key(decrypt(launch.encrypted_key))
    host = Login(hostname=machine.hostname, port=machine.port, user=launch.ticket.user, key=key)
    if (jump := machine.jump) is None:
        return Route(host=host)
    try:
        jump_key = read_private_key(jump.private_key)
    except ValueError as error:
        raise Fatal(f"The key of the jump host {jump.hostname} {error}.") from None
    return Route(host=host, jump=Login(hostname=jump.hostname, port=jump.port, user=jump.user, key=jump_key))


def note_address(changes: Changes, instance: Instance, launch: Launch, machine: Machine) -> None:
    """The machine runs, so a link can start to knock."""
    if instance.termination_reason:
        return
    route = _route_to(launch, machine)
    before = instance.route.jump if instance.encrypted_route else None
    if before and route.jump and before.key != route.jump.key:  # It was made anew, and so was its host key.
        changes.update(
            instance, host_keys={role: key for role, key in instance.host_keys.items() if role != "jump"}
        )
    changes.update(
        instance,
        hostname=machine.hostname,
        internal_address=machine.internal_address or machine.hostname,
        encrypted_route=encrypt(route.model_dump_json()),
        encrypted_last_route="",
    )
    revoke_lease(instance)
    changes.wake_leases()
    if instance.status == InstanceStatus.PENDING:
        total = decide_total_blocks(launch.offer.hardware, instance.requested_blocks)
        why = f"machine {machine.id} at {machine.hostname}"
        changes.transition(
            instance, InstanceStatus.PROVISIONING, why=why, total_blocks=total, status_message=""
        )
        wake_holder(changes, instance)


def lose_machine(changes: Changes, instance: Instance, loss: Loss | None, why: str, *, now: datetime) -> None:
    if instance.termination_reason:
        return
    is_new = instance.status == InstanceStatus.PROVISIONING
    if loss is Loss.INTERRUPTED:
        kind = "spot machine" if instance.offer and instance.offer.spot else "machine"
        reason, why = Termination.INTERRUPTED, f"The provider took the {kind} back. {why}"
    elif loss is Loss.BAD_IMAGE and is_new:
        reason = Termination.BAD_IMAGE
    else:
        reason = Termination.ERROR if is_new else Termination.VANISHED
    give_up_workloads(changes, instance, Ending.LOST, storable(f"Instance '{instance}' is lost. {why}"))
    begin_termination(changes, instance, reason, why, now=now)


def give_up(seen: Instance, reason: Termination, why: str, *, now: datetime) -> None:
    """End a pending instance, and those who wait for it and would fare no better."""
    with atomic_changes() as changes:
        followers = followers_of(seen, Fleet.objects.locked().get(id=seen.fleet_id))
        for instance in Instance.objects.filter(id=seen.id, status=InstanceStatus.PENDING).locked():
            begin_termination(changes, instance, reason, why, now=now)
            followed = f"The cluster's first instance, {instance}, got no machine. {why}"
            for follower in followers:
                begin_termination(changes, follower, Termination.FIRST_FAILED, followed, now=now)


def wake_followers(fleet: Fleet, *, now: datetime) -> None:
    """For when a cluster's first instance has got its machine, or has gone."""
    if not fleet.is_cluster:
        return
    cluster_of = cache(partial(load_cluster, fleet))
    with atomic_changes() as changes:
        for instance in fleet.instances.filter(status=InstanceStatus.PENDING, launches=None).locked():
            if cluster_of(instance.hold_id).lets_launch(instance):
                ask_provider(changes, instance, now=now)
