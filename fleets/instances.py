"""Steps in an instance's life. Each takes a row that its caller has locked."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import count
from typing import Any

from django.utils import timezone

from dstackd.core.changes import Changes
from dstackd.core.nudges import Task
from dstackd.core.text import storable
from fleets.decisions.blocks import decide_total_blocks
from fleets.decisions.silence import CHECK_INTERVAL
from fleets.models import Fleet, Instance
from fleets.statuses import InstanceStatus


def add_instances(changes: Changes, fleet: Fleet, fields_of_each: Sequence[dict[str, Any]]) -> list[Instance]:
    """Add instances under the lowest free numbers. The fleet's row must be locked."""
    used = set(Instance.objects.existing().filter(fleet_id=fleet.id).values_list("number", flat=True))
    free = (number for number in count() if number not in used)
    instances = [
        Instance(project_id=fleet.project_id, fleet=fleet, number=number, name=f"{fleet}-{number}", **fields)
        for fields, number in zip(fields_of_each, free, strict=False)
    ]
    for instance in instances:
        changes.record(f"Instance created for {instance.hostname}", changes.create(instance))
        changes.wake_leases()
    return instances


def note_silence(changes: Changes, instance: Instance, why: str, *, now: datetime) -> None:
    """The host cannot be heard or, if it is pending, cannot be set up."""
    if instance.silent_for is None:
        changes.update(instance, silent_for=timedelta(), due_at=now + CHECK_INTERVAL)
    if instance.status_message != storable(why):
        changes.update(instance, status_message=storable(why))
        changes.record(why, instance)


def follow_requested_blocks(changes: Changes, instance: Instance) -> None:
    """Split the instance as requested. Only while it is idle: other blocks would mean other GPUs."""
    if instance.status == InstanceStatus.IDLE and instance.requested_blocks == 0:
        begin_termination(changes, instance, "terminated_by_user", now=timezone.now())
    elif instance.status == InstanceStatus.IDLE and (offer := instance.offer):
        total = decide_total_blocks(offer.hardware, instance.requested_blocks)
        if total != instance.total_blocks or instance.awaits_split:
            changes.update(instance, total_blocks=total, awaits_split=False)
            changes.record(f"Instance split into {total} blocks", instance)
            changes.nudge(Task.PROCESS_DOMAIN, instance.project_id)


def begin_termination(changes: Changes, instance: Instance, reason: str, *, now: datetime) -> None:
    """Its link goes on to have the agent remove itself. For an unreachable host there is no point."""
    why = f"{reason}: {instance.status_message}" if instance.status_message else reason
    changes.transition(instance, InstanceStatus.TERMINATING, why=why, termination_reason=reason)
    changes.update(instance, silent_for=timedelta(), due_at=now + CHECK_INTERVAL)
    changes.wake_leases()
    if instance.unreachable:
        finish_termination(changes, instance, is_clean=False, now=now)


def finish_termination(changes: Changes, instance: Instance, *, is_clean: bool, now: datetime) -> None:
    if not is_clean and instance.offer is not None:
        changes.record("The host did not confirm its clean-up, so the agent's folder may be left", instance)
    changes.transition(instance, InstanceStatus.TERMINATED, finished_at=now, due_at=None)
    changes.update(
        instance, is_shown=instance.termination_reason == "error", encrypted_route="", encrypted_last_route=""
    )
    changes.nudge(Task.PROCESS_FLEET, instance.fleet_id)
