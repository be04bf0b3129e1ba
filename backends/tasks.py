from celery import shared_task
from django.utils import timezone

from backends.surveys import due_account_ids, reconcile_stock
from backends.warming import configured_account_ids, warm_up_backends
from dstackd.core.loops import answer_nudge, fan_out, sweep
from dstackd.core.nudges import Task


@sweep("refresh_backends", finds=[configured_account_ids])
def refresh_backends() -> None:
    fan_out(Task.REFRESH_BACKEND, due_account_ids(timezone.now()))
    warm_up_backends()  # Each worker on the fast queue gets a sweep sooner or later.


@shared_task(name=Task.REFRESH_BACKEND.value)
def refresh_backend(account_id: str) -> None:
    warm_up_backends(id=account_id)  # This is the queue that launches.
    answer_nudge(Task.REFRESH_BACKEND, account_id, reconcile_stock)
