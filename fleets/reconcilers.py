from datetime import datetime
from uuid import UUID

from django.conf import settings
from django.db.models import Q

from dstackd.core.changes import Changes, atomic_changes
from dstackd.core.nudges import Task
from fleets.decisions.silence import CHECK_INTERVAL, UNREACHABLE_AT, decide_silence
from fleets.instances import begin_termination, finish_termination, note_silence
from fleets.models import Fleet, Instance
from fleets.statuses import Ending, FleetStatus, InstanceStatus


def due_fleet_ids(now: datetime) -> list[UUID]:
    return list(Fleet.objects.filter(due_at__lte=now).values_list("id", flat=True))


def reconcile_fleet(fleet_id: UUID, *, now: datetime) -> None:
    """A terminating fleet stays due until its last instance is gone."""
    fleet = Fleet.objects.filter(id=fleet_id, status=FleetStatus.TERMINATING).first()
    if fleet is not None and not fleet.instances.existing().exists():
        with atomic_changes() as changes:
            changes.transition(fleet, FleetStatus.TERMINATED, due_at=None)


def due_instance_ids(now: datetime) -> list[UUID]:
    unheard = Instance.objects.in_service().unlinked().filter(silent_for=None).values("id")
    return list(Instance.objects.filter(Q(due_at__lte=now) | Q(id__in=unheard)).values_list("id", flat=True))


def reconcile_instance(instance_id: UUID, *, now: datetime) -> None:
    with atomic_changes() as changes:
        instance = Instance.objects.existing().filter(id=instance_id).locked().first()
        if instance is None:
            return
        is_due = instance.due_at is not None and instance.due_at <= now
        if instance.silent_for is not None:
            if is_due:
                _follow_silence(changes, instance, now)
        elif Instance.objects.filter(id=instance_id).unlinked().exists():
            note_silence(changes, instance, "No worker is connected to it.", now=now)
        elif is_due:
            changes.update(instance, due_at=None)


def _follow_silence(changes: Changes, instance: Instance, now: datetime) -> None:
    assert instance.silent_for is not None
    assert instance.due_at is not None
    silence = decide_silence(instance.silent_for, checked_at=instance.due_at - CHECK_INTERVAL, now=now)
    changes.update(instance, silent_for=silence, due_at=now + CHECK_INTERVAL)
    if instance.status == InstanceStatus.PENDING:
        if silence >= settings.HOST_SETUP_TIMEOUT:
            begin_termination(changes, instance, "error", now=now)
        return
    if instance.status == InstanceStatus.TERMINATING:  # Only a backstop: its link gives up sooner.
        if silence >= settings.HOST_SETUP_TIMEOUT:
            finish_termination(changes, instance, is_clean=False, now=now)
        return
    if silence >= settings.HOST_TIMEOUT * UNREACHABLE_AT and not instance.unreachable:
        changes.update(instance, unreachable=True)
        changes.record("Instance is unreachable", instance)
    if silence >= settings.HOST_TIMEOUT:
        changes.update(instance, due_at=None)
        _give_up_workloads(changes, instance)


def _give_up_workloads(changes: Changes, instance: Instance) -> None:
    """If the host ever returns, its agent removes them: they are no longer among those that should exist."""
    running = instance.allocations.filter(released_at=None, ending="")
    for owner_id in running.order_by("id").select_for_update(no_key=True).values_list("owner_id", flat=True):
        changes.nudge(Task.PROCESS_RUN, owner_id)
    seconds = settings.HOST_TIMEOUT.total_seconds()
    message = f"Instance '{instance}' did not answer for {seconds:.0f} s. {instance.status_message}"
    running.update(ending=Ending.UNREACHABLE, message=message.strip())
