"""Steps in an instance's life. Each takes a row that its caller has locked."""

from datetime import datetime, timedelta
from itertools import count
from typing import Any

from backends.offers import Hardware, Offer
from backends.types import BackendType
from dstackd.core.changes import Changes
from dstackd.core.nudges import Task
from dstackd.core.text import storable
from fleets.decisions.blocks import decide_total_blocks
from fleets.decisions.hardware import as_advertised
from fleets.decisions.silence import CHECK_INTERVAL
from fleets.models import Fleet, Instance
from fleets.statuses import InstanceStatus


def add_instance(changes: Changes, fleet: Fleet, **fields: Any) -> Instance:
    """Add an instance under the lowest free number. The fleet's row must be locked."""
    used = set(fleet.instances.existing().values_list("number", flat=True))
    number = next(number for number in count() if number not in used)
    instance = Instance(
        project_id=fleet.project_id, fleet=fleet, number=number, name=f"{fleet}-{number}", **fields
    )
    changes.create(instance)
    changes.record("Instance created", instance)
    changes.wake_link(instance.id)
    return instance


def note_contact(changes: Changes, instance: Instance, hardware: Hardware) -> None:
    """The host's agent has answered, with what it found there."""
    if instance.unreachable:
        changes.record("Instance is reachable again", instance)
    offer = Offer(BackendType.REMOTE, region="local", instance_type="local", hardware=as_advertised(hardware))
    changes.update(
        instance, offer_data=Instance.dump_offer(offer), silent_for=None, unreachable=False, status_message=""
    )
    if instance.status == InstanceStatus.PENDING:
        changes.transition(instance, InstanceStatus.PROVISIONING)
        changes.transition(instance, InstanceStatus.IDLE)
    follow_requested_blocks(changes, instance)
    changes.nudge(Task.PROCESS_DOMAIN, instance.project_id)


def note_silence(changes: Changes, instance: Instance, why: str, *, now: datetime) -> None:
    if instance.silent_for is None:
        changes.update(instance, silent_for=timedelta(), due_at=now + CHECK_INTERVAL)
    if instance.status_message != storable(why):
        changes.update(instance, status_message=storable(why))


def follow_requested_blocks(changes: Changes, instance: Instance) -> None:
    """Split the instance as requested. Only while it is idle: other blocks would mean other GPUs."""
    if instance.status == InstanceStatus.IDLE and (offer := instance.offer):
        total = decide_total_blocks(offer.hardware, instance.requested_blocks)
        if total != instance.total_blocks:
            changes.update(instance, total_blocks=total)
            changes.record(f"Instance split into {total} blocks", instance)


def begin_termination(changes: Changes, instance: Instance, reason: str, *, now: datetime) -> None:
    changes.transition(
        instance, InstanceStatus.TERMINATING, why=reason, termination_reason=reason, due_at=now
    )
    changes.nudge(Task.PROCESS_INSTANCE, instance.id)
