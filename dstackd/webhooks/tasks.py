from celery import shared_task
from django.utils import timezone

from dstackd.core.loops import answer_nudge, fan_out, sweep
from dstackd.core.nudges import Task
from dstackd.webhooks.collecting import active_webhook_ids, collect_events
from dstackd.webhooks.sending import due_webhook_ids, send_due


@sweep("process_webhooks", finds=[active_webhook_ids])
def process_webhooks() -> None:
    if collect_events(timezone.now()):
        fan_out(Task.PROCESS_WEBHOOK, due_webhook_ids(timezone.now()))


@shared_task(name=Task.PROCESS_WEBHOOK.value)
def process_webhook(webhook_id: str) -> None:
    answer_nudge(Task.PROCESS_WEBHOOK, webhook_id, send_due)
