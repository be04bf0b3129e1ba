from celery import shared_task
from django.utils import timezone

from dstackd.core.locks import exclusively
from dstackd.operations.retention import prune_allowances, prune_events, prune_logs, prune_sessions


@shared_task(name="prune_history")
def prune_history() -> None:
    def prune() -> None:
        for step in (prune_logs, prune_events, prune_sessions):
            step(now=timezone.now())
        prune_allowances()

    exclusively([("prune", "history")], prune)
