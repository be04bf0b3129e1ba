from datetime import datetime
from uuid import UUID

from celery import shared_task
from django.utils import timezone

from dstackd.core.loops import answer_nudge, fan_out, sweep
from dstackd.core.nudges import Task
from fleets.gateways.reconciler import due_gateway_ids, reconcile_gateway
from fleets.gateways.upstreams import due_upstream_ids, reconcile_upstream
from fleets.models.gateways import Gateway


@sweep("process_gateways", finds=[due_gateway_ids, due_upstream_ids])
def process_gateways() -> None:
    fan_out(Task.PROCESS_GATEWAY, [*due_gateway_ids(timezone.now()), *due_upstream_ids(timezone.now())])


@shared_task(name=Task.PROCESS_GATEWAY.value)
def process_gateway(subject_id: str) -> None:
    """For a gateway, or one of its upstreams. Each has a lock of its own."""
    answer_nudge(Task.PROCESS_GATEWAY, subject_id, _reconcile)


def _reconcile(subject_id: UUID, *, now: datetime) -> None:
    reconcile = reconcile_gateway if Gateway.objects.filter(id=subject_id).exists() else reconcile_upstream
    reconcile(subject_id, now=now)
