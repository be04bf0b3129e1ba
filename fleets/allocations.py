"""How work gets blocks and gives them back."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import takewhile
from uuid import UUID

from django.db.models import QuerySet

from dstackd.core.bulk import update_rows
from dstackd.core.changes import Changes, Conflict
from dstackd.core.encryption import encrypt
from dstackd.core.models import Subject
from dstackd.core.nudges import Task
from dstackd.core.prepared import prepared
from fleets.agent.protocol import Workload
from fleets.capacity import taken_blocks_on
from fleets.decisions.blocks import Blocks
from fleets.decisions.capacity import Host
from fleets.decisions.terminations import Termination
from fleets.instances import become_idle, begin_termination, follow_requested_blocks, is_container
from fleets.models import Allocation, BlockClaim, Instance
from fleets.statuses import READY_STATUSES, Desired, InstanceStatus
from fleets.volumes.claims import claim_volumes


@dataclass(frozen=True)
class Claim:
    holder: Subject  # The allocation takes its id.
    owner_id: UUID
    host: Host
    blocks: Blocks
    workload: Workload
    starts_late: bool = False
    volume_ids: Collection[UUID] = ()
    port: int | None = None


def allocate(changes: Changes, claims: Sequence[Claim]) -> None:
    """Grant every claim, or raise `Conflict` if an instance is no longer as it was loaded."""
    instances = {it.id: it for it in _lock_instances({claim.host.id for claim in claims})}
    taken = taken_blocks_on(instances)
    for claim in claims:
        instance = instances[claim.host.id]
        # Other GPUs or another split would give the same block numbers another meaning.
        if (
            instance.status not in READY_STATUSES
            or instance.trouble
            or instance.held_for not in (None, claim.owner_id)
            or (instance.total_blocks, instance.offer) != (claim.host.total_blocks, claim.host.offer)
            or not taken[instance.id].isdisjoint(claim.blocks)
        ):
            raise Conflict(f"instance {instance.id}")
        container = claim.workload["container"]
        if container is not None and container["network"] == "bridge" and claim.port:
            container["ports"] = sorted({*container["ports"], claim.port})  # For a gateway's tunnel.
        allocation = Allocation(
            id=claim.holder.id,
            instance=instance,
            owner_id=claim.owner_id,
            blocks=claim.blocks,
            port=claim.port,
            is_on_host_network=container is None or container["network"] == "host",
            encrypted_workload=encrypt(json.dumps(claim.workload)),
            desired=Desired.HOLD if claim.starts_late else Desired.RUN,
        )
        claim_volumes(changes, changes.create(allocation), claim.volume_ids)
        changes.record(
            f"Assigned {len(claim.blocks)} of {instance.total_blocks} blocks", claim.holder, instance
        )
        for block in claim.blocks:
            changes.create(BlockClaim(instance=instance, block=block, allocation=allocation))
        if instance.status == InstanceStatus.IDLE:
            changes.transition(instance, InstanceStatus.BUSY, idle_since=None, held_for=None)
        changes.wake_link(instance.id)
        if claim.host.is_held:  # Others may be waiting for the blocks that are left.
            changes.nudge(Task.PROCESS_DOMAIN, instance.project_id)


def desire(changes: Changes, allocations: Collection[Allocation], desired: Desired) -> None:
    """Ask for workloads to start, to stop or to be killed. Each overrides those before, never the reverse."""
    milder = list(takewhile(lambda each: each is not desired, Desired))
    if affected := [allocation for allocation in allocations if allocation.desired in milder]:
        Allocation.objects.filter(id__in=[row.id for row in affected], desired__in=milder).update(
            desired=desired
        )
        for allocation in affected:
            changes.wake_link(allocation.instance_id)


def release(changes: Changes, allocations: Collection[Allocation], *, now: datetime) -> None:
    """Free the blocks of workloads that have ended, and offer them to the queue."""
    if not allocations:
        return
    # Locked first, so that of two jobs that end together the later one sees the instance empty.
    instances = {it.id: it for it in _lock_instances({allocation.instance_id for allocation in allocations})}
    BlockClaim.objects.filter(allocation__in=allocations).delete()
    for allocation in allocations:
        allocation.released_at, allocation.encrypted_workload = now, ""
    update_rows({allocation: {"released_at", "encrypted_workload"} for allocation in allocations})
    taken = taken_blocks_on(instances)
    for instance in instances.values():
        if instance.status == InstanceStatus.BUSY and is_container(instance):
            begin_termination(changes, instance, Termination.NO_LONGER_AWAITED, now=now)
        elif instance.status == InstanceStatus.BUSY and not taken[instance.id]:
            become_idle(changes, instance, now=now)
            follow_requested_blocks(changes, instance)
        changes.nudge(Task.PROCESS_DOMAIN, instance.project_id)


@prepared
def _lock_instances(ids: Collection[UUID]) -> QuerySet[Instance]:
    return Instance.objects.locked().filter(id__in=ids)
