"""The loop that gets a cloud instance its machine, watches it, and gives it back.

Each step commits its intent, calls the provider, and commits the result. A worker may die between any two:
an instance has at most one open launch, and a launch closes only once the provider has no machine for it.
"""

from datetime import datetime, timedelta
from uuid import UUID

from django.conf import settings
from django.db.models import QuerySet

from backends.errors import BackendError, Throttled, Unsure
from backends.protocol import CALL_TIMEOUT
from dstackd.core.alarms import nudge_at
from dstackd.core.changes import atomic_changes
from dstackd.core.nudges import Task
from dstackd.core.prepared import prepared
from dstackd.core.text import storable
from fleets.cloud.choosing import open_next_launch
from fleets.cloud.clusters import load_cluster
from fleets.cloud.following import follow
from fleets.cloud.launching import get_machine
from fleets.cloud.passes import AT_ONCE, CHECK_INTERVAL, Pass, Pause
from fleets.cloud.returning import give_back
from fleets.cloud.steps import wake_followers
from fleets.decisions.silence import decide_silence
from fleets.decisions.terminations import Termination
from fleets.instances import finish_termination
from fleets.models import Instance
from fleets.statuses import InstanceStatus

LONGEST_GAP = 4 * CALL_TIMEOUT  # Between two steps, with the server up and the provider hanging.

_NOT_CONFIRMED = "The provider has not confirmed the machine's end:"


@prepared
def due_machine_ids(now: datetime) -> QuerySet[Instance, UUID]:
    return Instance.objects.filter(machine_due_at__lte=now).values_list("id", flat=True)


def reconcile_machine(instance_id: UUID, *, now: datetime) -> None:
    instance = Instance.objects.filter(id=instance_id, machine_due_at__isnull=False).first()
    due_at = instance and instance.machine_due_at
    if due_at and due_at <= now:
        seen, due_at = due_at, _take(Pass(instance_id, now))
        # Whoever has asked for another look meanwhile, as by terminating it, wins.
        if not Instance.objects.filter(id=instance_id, machine_due_at=seen).update(machine_due_at=due_at):
            due_at = now
    if due_at:
        nudge_at(Task.PROCESS_MACHINE, instance_id, due_at)


def _take(turn: Pass) -> datetime | None:
    pause: Pause = AT_ONCE
    while pause == AT_ONCE:
        try:
            pause = _step(turn)
        except Throttled as error:
            pause = max(error.retry_after, timedelta(milliseconds=10))
        except BackendError as error:
            _note_error(turn, error)
            pause = turn.poll_interval() if isinstance(error, Unsure) else CHECK_INTERVAL
    return None if pause is None else turn.now + pause


def _step(turn: Pass) -> Pause:
    turn.instance = Instance.objects.select_related("fleet").get(id=turn.instance_id)
    status = turn.instance.status
    launch = turn.instance.launches.open().select_related("account").first()
    if launch is None and turn.is_pending:
        return _choose(turn)
    if launch is None:
        _finish(turn)
        return None
    turn.launch = launch
    _count_wait(turn)
    if status in (InstanceStatus.PENDING, InstanceStatus.PROVISIONING) and _is_late(turn):
        why = f"It was not up within {launch.waited.total_seconds():.0f} s. {turn.instance.status_message}"
        return turn.terminate(Termination.NOT_UP_IN_TIME, why)
    if status == InstanceStatus.TERMINATING or launch.failure:
        return give_back(turn)
    if not launch.machine_id:
        return get_machine(turn)
    return follow(turn, turn.find())


def _choose(turn: Pass) -> Pause:
    cluster = load_cluster(turn.instance.fleet, turn.instance.hold_id)
    if not cluster.lets_launch(turn.instance):
        return CHECK_INTERVAL
    open_next_launch(turn.instance, cluster, now=turn.now)
    return AT_ONCE


def _finish(turn: Pass) -> None:
    with atomic_changes() as changes:
        for instance in Instance.objects.filter(
            id=turn.instance_id, status=InstanceStatus.TERMINATING
        ).locked():
            changes.update(instance, status_message=_cause_of_end(instance))
            finish_termination(changes, instance, is_clean=True, now=turn.now)
    wake_followers(turn.instance.fleet, now=turn.now)


def _note_error(turn: Pass, error: BackendError) -> None:
    with atomic_changes() as changes:
        instance = Instance.objects.locked().get(id=turn.instance_id)
        if instance.status == InstanceStatus.TERMINATING:
            message = f"{_cause_of_end(instance)} {_NOT_CONFIRMED} {error}"
        elif instance.status == InstanceStatus.PENDING:
            message = str(error)
        else:  # What its link says of it matters more.
            return
        if (message := storable(message).strip()) != instance.status_message:
            changes.update(instance, status_message=message)
            changes.record(message, instance)


def _cause_of_end(instance: Instance) -> str:
    return instance.status_message.partition(_NOT_CONFIRMED)[0].strip()


def _count_wait(turn: Pass) -> None:
    launch, now = turn.launch, turn.now
    waited = decide_silence(launch.waited, checked_at=launch.checked_at, now=now, longest_gap=LONGEST_GAP)
    launch.waited, launch.checked_at = timedelta() if turn.is_answering else waited, now
    launch.save(update_fields=["waited", "checked_at"])


def _is_late(turn: Pass) -> bool:
    limit: timedelta = settings.BOOT_TIME_LIMIT
    waited: timedelta = turn.launch.waited
    return waited >= limit and waited >= turn.backend.LEAST_BOOT_TIME_LIMIT
