"""How work gets blocks and gives them back. This is all of `fleets` that the scheduler and the runs use."""

import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import takewhile
from uuid import UUID

from django.db.models import QuerySet

from dstackd.core.changes import Changes, Conflict
from dstackd.core.encryption import encrypt
from dstackd.core.models import Subject
from dstackd.core.nudges import Task
from fleets.agent.protocol import Workload
from fleets.decisions.blocks import Blocks
from fleets.decisions.capacity import FleetCapacity, Host
from fleets.instances import follow_requested_blocks
from fleets.models import Allocation, BlockClaim, Fleet, FleetKind, Instance
from fleets.statuses import READY_STATUSES, Desired, FleetStatus, InstanceStatus


@dataclass(frozen=True)
class Claim:
    holder: Subject  # The allocation takes its id.
    owner_id: UUID
    host: Host
    blocks: Blocks
    workload: Workload
    is_held: bool = False


def load_capacity(project_id: UUID) -> list[FleetCapacity]:
    taken = _taken_blocks(BlockClaim.objects.filter(instance__project_id=project_id))
    hosts: defaultdict[UUID, list[Host]] = defaultdict(list)
    ready = Instance.objects.filter(project_id=project_id, status__in=READY_STATUSES)
    for instance in ready.defer("encrypted_route", "encrypted_last_route", "host_keys").order_by("number"):
        hosts[instance.fleet_id].append(_as_host(instance, taken[instance.id]))
    fleets = Fleet.objects.filter(project_id=project_id, status=FleetStatus.ACTIVE).order_by("name")
    columns = fleets.values_list("id", "name", "kind", "is_cluster", "spec__configuration__env")
    return [
        FleetCapacity(fleet_id, name, tuple(hosts[fleet_id]), kind == FleetKind.LOCAL, is_cluster, env or {})
        for fleet_id, name, kind, is_cluster, env in columns
    ]


def allocate(changes: Changes, claims: Sequence[Claim]) -> None:
    """Grant every claim, or raise `Conflict` if an instance is no longer as it was loaded."""
    instances = Instance.objects.locked().in_bulk({claim.host.id for claim in claims})
    taken = _taken_blocks(BlockClaim.objects.filter(instance__in=instances))
    for claim in claims:
        instance = instances[claim.host.id]
        # Other GPUs or another split would give the same block numbers another meaning.
        if (
            instance.status not in READY_STATUSES
            or instance.trouble
            or (instance.total_blocks, instance.offer) != (claim.host.total_blocks, claim.host.offer)
            or not taken[instance.id].isdisjoint(claim.blocks)
        ):
            raise Conflict(f"instance {instance.id}")
        allocation = Allocation(
            id=claim.holder.id,
            instance=instance,
            owner_id=claim.owner_id,
            blocks=claim.blocks,
            encrypted_workload=encrypt(json.dumps(claim.workload)),
            desired=Desired.HOLD if claim.is_held else Desired.RUN,
        )
        changes.create(allocation)
        changes.record(
            f"Assigned {len(claim.blocks)} of {instance.total_blocks} blocks", claim.holder, instance
        )
        for block in claim.blocks:
            changes.create(BlockClaim(instance=instance, block=block, allocation=allocation))
        if instance.status == InstanceStatus.IDLE:
            changes.transition(instance, InstanceStatus.BUSY)
        changes.wake_link(instance.id)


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
    ids = [allocation.id for allocation in allocations]
    # Locked first, so that of two jobs that end together the later one sees the instance empty.
    instances = Instance.objects.locked().in_bulk({allocation.instance_id for allocation in allocations})
    BlockClaim.objects.filter(allocation__in=ids).delete()
    Allocation.objects.filter(id__in=ids).update(released_at=now, encrypted_workload="")
    taken = _taken_blocks(BlockClaim.objects.filter(instance__in=instances))
    for instance in instances.values():
        if instance.status == InstanceStatus.BUSY and not taken[instance.id]:
            changes.transition(instance, InstanceStatus.IDLE)
            follow_requested_blocks(changes, instance)
        changes.nudge(Task.PROCESS_DOMAIN, instance.project_id)


def _taken_blocks(claims: QuerySet[BlockClaim]) -> defaultdict[UUID, set[int]]:
    taken: defaultdict[UUID, set[int]] = defaultdict(set)
    for instance_id, block in claims.values_list("instance_id", "block"):
        taken[instance_id].add(block)
    return taken


def _as_host(instance: Instance, taken: set[int]) -> Host:
    offer, total = instance.offer, instance.total_blocks
    assert offer is not None, "a ready instance has been reached"
    assert total is not None
    return Host(
        id=instance.id,
        name=instance.name,
        number=instance.number,
        hostname=instance.hostname,
        offer=offer,
        total_blocks=total,
        free_blocks=tuple(block for block in range(total) if block not in taken),
        internal_address=instance.internal_address,
        user=instance.user,
        trouble=instance.trouble,
        runs_images=instance.runs_containers,
        is_silent=instance.silent_for is not None,
    )
