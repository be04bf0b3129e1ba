"""An instance's loop: it follows the silence of a host."""

from datetime import datetime
from uuid import UUID

from django.conf import settings
from django.db.models import Q, QuerySet

from dstackd.core.changes import Changes, atomic_changes
from dstackd.core.prepared import prepared
from fleets.decisions.silence import CHECK_INTERVAL, UNREACHABLE_AT, decide_silence
from fleets.decisions.terminations import Termination
from fleets.instances import begin_termination, finish_termination, give_up_workloads, note_silence
from fleets.models import Instance
from fleets.models.machines import InstanceQuerySet
from fleets.statuses import READY_STATUSES, Ending, InstanceStatus


@prepared
def due_instance_ids(now: datetime) -> QuerySet[Instance, UUID]:
    unheard = _unheard().filter(silent_for=None).values("id")
    return Instance.objects.filter(Q(due_at__lte=now) | Q(id__in=unheard)).values_list("id", flat=True)


def _unheard() -> InstanceQuerySet:
    """Those that a link should hold, and none does. A cloud instance that is not up yet has its own clock."""
    is_starting = Q(requisition__isnull=False) & ~Q(status__in=READY_STATUSES)
    return Instance.objects.in_service().exclude(is_starting).unlinked()


def reconcile_instance(instance_id: UUID, *, now: datetime) -> None:
    with atomic_changes() as changes:
        instance = Instance.objects.existing().filter(id=instance_id).locked().first()
        if instance is None:
            return
        is_due = instance.due_at is not None and instance.due_at <= now
        if instance.silent_for is not None:
            if is_due:
                _follow_silence(changes, instance, now)
        elif _unheard().filter(id=instance_id).exists():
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
            begin_termination(changes, instance, Termination.ERROR, now=now)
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
        seconds = settings.HOST_TIMEOUT.total_seconds()
        message = f"Instance '{instance}' did not answer for {seconds:.0f} s. {instance.status_message}"
        give_up_workloads(changes, instance, Ending.UNREACHABLE, message.strip())
