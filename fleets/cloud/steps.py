"""Steps in a cloud instance's life. Each takes a row that its caller has locked."""

from collections.abc import Sequence
from datetime import datetime

from backends.offers import Offer
from backends.protocol import Loss, Machine
from dstackd.core.changes import Changes, atomic_changes
from dstackd.core.encryption import decrypt, encrypt
from dstackd.core.nudges import Task
from dstackd.core.text import storable
from fleets.cloud.clusters import load_cluster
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


def note_address(changes: Changes, instance: Instance, launch: Launch, machine: Machine) -> None:
    """The machine runs, so a link can start to knock."""
    if instance.termination_reason:
        return
    assert machine.hostname is not None
    key = read_private_key(decrypt(launch.encrypted_key))
    route = Route(host=Login(hostname=machine.hostname, port=machine.port, user=launch.ticket.user, key=key))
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
    if loss is Loss.INTERRUPTED:
        reason, why = Termination.INTERRUPTED, f"The provider took the spot machine back. {why}"
    else:
        reason = Termination.ERROR if instance.status == InstanceStatus.PROVISIONING else Termination.VANISHED
    give_up_workloads(changes, instance, Ending.LOST, storable(f"Instance '{instance}' is lost. {why}"))
    begin_termination(changes, instance, reason, why, now=now)


def wake_followers(fleet: Fleet, *, now: datetime) -> None:
    """For when a cluster's first instance has got its machine, or has gone."""
    if not fleet.is_cluster:
        return
    cluster = load_cluster(fleet)
    with atomic_changes() as changes:
        for instance in fleet.instances.filter(status=InstanceStatus.PENDING, launches=None).locked():
            if cluster.lets_launch(instance):
                ask_provider(changes, instance, now=now)
