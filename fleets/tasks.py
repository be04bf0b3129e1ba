from celery import shared_task
from django.utils import timezone

from dstackd.core.locks import exclusively
from dstackd.core.loops import answer_nudge, fan_out
from dstackd.core.nudges import Task
from fleets.reconcilers import due_fleet_ids, due_instance_ids, reconcile_fleet, reconcile_instance
from fleets.usage import prune_samples


@shared_task(name="process_fleets")
def process_fleets() -> None:
    fan_out(Task.PROCESS_FLEET, due_fleet_ids(timezone.now()))


@shared_task(name=Task.PROCESS_FLEET.value)
def process_fleet(fleet_id: str) -> None:
    answer_nudge(Task.PROCESS_FLEET, fleet_id, reconcile_fleet)


@shared_task(name="process_instances")
def process_instances() -> None:
    fan_out(Task.PROCESS_INSTANCE, due_instance_ids(timezone.now()))


@shared_task(name=Task.PROCESS_INSTANCE.value)
def process_instance(instance_id: str) -> None:
    answer_nudge(Task.PROCESS_INSTANCE, instance_id, reconcile_instance)


@shared_task(name="prune_metrics")
def prune_metrics() -> None:
    exclusively([("prune", "metrics")], lambda: prune_samples(now=timezone.now()))
