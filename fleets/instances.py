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
from fleets.decisions.terminations import SET_UP_FAILURES, Termination
from fleets.models import Fleet, Instance
from fleets.statuses import CordonState, Ending, InstanceStatus


def is_container(instance: Instance) -> bool:
    """Or, while it is pending, is expected to be."""
    return bool(instance.offer_data and instance.offer_data.get("is_container"))


def add_instances(changes: Changes, fleet: Fleet, fields_of_each: Sequence[dict[str, Any]]) -> list[Instance]:
    """Add instances under the lowest free numbers. The fleet's row must be locked."""
    used = set(Instance.objects.existing().filter(fleet_id=fleet.id).values_list("number", flat=True))
    free = (number for number in count() if number not in used)
    instances = [
        Instance(project_id=fleet.project_id, fleet=fleet, number=number, name=f"{fleet}-{number}", **fields)
        for fields, number in zip(fields_of_each, free, strict=False)
    ]
    for instance in instances:
        changes.create(instance)
        if instance.is_cloud:
            changes.record("Instance created", instance)
        else:
            changes.record(f"Instance created for {instance.hostname}", instance)
            changes.wake_leases()
    return instances


def note_silence(changes: Changes, instance: Instance, why: str, *, now: datetime) -> None:
    """The host cannot be heard or, if it is pending, cannot be set up."""
    if instance.status == InstanceStatus.PROVISIONING:  # It is booting: this matters only if it never ends.
        if instance.status_message != storable(why):
            changes.update(instance, status_message=storable(why))
        return
    if instance.silent_for is None:
        changes.update(instance, silent_for=timedelta(), due_at=now + CHECK_INTERVAL)
        if instance.is_cloud:
            ask_provider(changes, instance, now=now)
    if instance.status_message != storable(why):
        changes.update(instance, status_message=storable(why))
        changes.record(why, instance)


def follow_requested_blocks(changes: Changes, instance: Instance) -> None:
    """Split the instance as requested. Only while it is idle: other blocks would mean other GPUs."""
    if instance.status == InstanceStatus.IDLE and instance.requested_blocks == 0:
        begin_termination(changes, instance, Termination.BY_USER, now=timezone.now())
    elif instance.status == InstanceStatus.IDLE and (offer := instance.offer):
        total = decide_total_blocks(offer.hardware, instance.requested_blocks)
        if total != instance.total_blocks or instance.awaits_split:
            changes.update(instance, total_blocks=total, awaits_split=False)
            changes.record(f"Instance split into {total} blocks", instance)
            changes.nudge(Task.PROCESS_DOMAIN, instance.project_id)


def become_idle(changes: Changes, instance: Instance, *, now: datetime) -> None:
    was_draining = instance.cordon_state is CordonState.DRAINING
    changes.transition(instance, InstanceStatus.IDLE, idle_since=now)
    if was_draining:
        note_drained(changes, instance)
    if instance.is_cloud:
        changes.nudge(Task.PROCESS_FLEET, instance.fleet_id)
        wake_holder(changes, instance)


def note_drained(changes: Changes, instance: Instance) -> None:
    changes.record("Instance is drained: no job is left on it", instance)


def ask_provider(changes: Changes, instance: Instance, *, now: datetime) -> None:
    changes.update(instance, machine_due_at=now)
    changes.nudge(Task.PROCESS_MACHINE, instance.id)


def wake_holder(changes: Changes, instance: Instance) -> None:
    if instance.held_for is not None:
        changes.nudge(Task.PROCESS_RUN, instance.held_for)


def give_up_workloads(changes: Changes, instance: Instance, ending: Ending, message: str) -> None:
    """If the host ever returns, its agent removes them: they are no longer among those that should exist."""
    running = instance.allocations.filter(released_at=None, ending="")
    for owner_id in running.order_by("id").select_for_update(no_key=True).values_list("owner_id", flat=True):
        changes.nudge(Task.PROCESS_RUN, owner_id)
    running.update(ending=ending, message=message)


def begin_termination(
    changes: Changes, instance: Instance, reason: Termination, message: str = "", *, now: datetime
) -> None:
    """A cloud machine goes back to its provider. Any other host's agent removes itself, if it answers."""
    if message or instance.is_cloud:
        changes.update(instance, status_message=storable(message))
    why = f"{reason}: {instance.status_message}" if instance.status_message else reason
    changes.transition(instance, InstanceStatus.TERMINATING, why=why, termination_reason=reason)
    changes.wake_leases()
    if instance.is_cloud:
        changes.update(instance, silent_for=None, due_at=None, encrypted_route="", encrypted_last_route="")
        changes.update(instance, encrypted_rental="")
        ask_provider(changes, instance, now=now)
        wake_holder(changes, instance)
        changes.nudge(Task.PROCESS_FLEET, instance.fleet_id)
        return
    changes.update(instance, silent_for=timedelta(), due_at=now + CHECK_INTERVAL)
    if instance.unreachable:
        finish_termination(changes, instance, is_clean=False, now=now)


def finish_termination(changes: Changes, instance: Instance, *, is_clean: bool, now: datetime) -> None:
    if not is_clean and instance.offer is not None:
        changes.record("The host did not confirm its clean-up, so the agent's folder may be left", instance)
    changes.transition(instance, InstanceStatus.TERMINATED, finished_at=now, due_at=None, machine_due_at=None)
    # A run tells of its own instances' failures.
    is_for_a_run = instance.is_cloud and instance.requested.is_for_a_run
    is_shown = instance.termination_reason in SET_UP_FAILURES and not is_for_a_run
    changes.update(instance, is_shown=is_shown, encrypted_route="", encrypted_last_route="")
    changes.nudge(Task.PROCESS_FLEET, instance.fleet_id)
    if instance.is_cloud:  # Its fleet may have room again.
        changes.nudge(Task.PROCESS_DOMAIN, instance.project_id)
        wake_volumes(changes, instance)


def wake_volumes(changes: Changes, instance: Instance) -> None:
    """Those that were kept for it may be free now."""
    for volume_id in (
        instance.mountings.values_list("volume_id", flat=True) if instance.requested.places else ()
    ):
        changes.nudge(Task.PROCESS_VOLUME, volume_id)
