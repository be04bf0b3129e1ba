from celery import shared_task
from django.utils import timezone

from dstackd.core.locks import exclusively
from dstackd.core.loops import answer_nudge, fan_out, sweep
from dstackd.core.nudges import Task
from fleets.cloud.machines import due_machine_ids, reconcile_machine
from fleets.cloud.placement_groups import due_group_ids, reconcile_placement_group
from fleets.fleet_reconciler import due_fleet_ids, reconcile_fleet
from fleets.instance_reconciler import due_instance_ids, reconcile_instance
from fleets.traffic import prune_request_counts
from fleets.usage import prune_samples


@sweep("process_fleets", finds=[due_fleet_ids, due_group_ids])
def process_fleets() -> None:
    fan_out(Task.PROCESS_FLEET, due_fleet_ids(timezone.now()))
    fan_out(Task.PROCESS_PLACEMENT_GROUP, due_group_ids(timezone.now()))


@shared_task(name=Task.PROCESS_FLEET.value)
def process_fleet(fleet_id: str) -> None:
    answer_nudge(Task.PROCESS_FLEET, fleet_id, reconcile_fleet)


@sweep("process_instances", finds=[due_instance_ids, due_machine_ids])
def process_instances() -> None:
    fan_out(Task.PROCESS_INSTANCE, due_instance_ids(timezone.now()))
    fan_out(Task.PROCESS_MACHINE, due_machine_ids(timezone.now()))


@shared_task(name=Task.PROCESS_INSTANCE.value)
def process_instance(instance_id: str) -> None:
    answer_nudge(Task.PROCESS_INSTANCE, instance_id, reconcile_instance)


@shared_task(name=Task.PROCESS_MACHINE.value)
def process_machine(instance_id: str) -> None:
    answer_nudge(Task.PROCESS_MACHINE, instance_id, reconcile_machine)


@shared_task(name=Task.PROCESS_PLACEMENT_GROUP.value)
def process_placement_group(group_id: str) -> None:
    answer_nudge(Task.PROCESS_PLACEMENT_GROUP, group_id, reconcile_placement_group)


@shared_task(name="prune_metrics")
def prune_metrics() -> None:
    def prune() -> None:
        prune_samples(now=timezone.now())
        prune_request_counts(now=timezone.now())

    exclusively([("prune", "metrics")], prune)
