from celery import shared_task
from django.utils import timezone

from dstackd.core.loops import answer_nudge, fan_out, sweep
from dstackd.core.nudges import Task
from fleets.volumes.reconciler import due_volume_ids, reconcile_volume


@sweep("process_volumes", finds=[due_volume_ids])
def process_volumes() -> None:
    fan_out(Task.PROCESS_VOLUME, due_volume_ids(timezone.now()))


@shared_task(name=Task.PROCESS_VOLUME.value)
def process_volume(volume_id: str) -> None:
    answer_nudge(Task.PROCESS_VOLUME, volume_id, reconcile_volume)
