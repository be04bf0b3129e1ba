"""Celery's queues. A worker takes messages as they come, so tasks wait in the broker only while none runs."""

import time
from typing import Any

from celery import current_app
from kombu.exceptions import OperationalError

from dstackd.core.queue_names import QUEUES
from dstackd.monitoring.pulse import Condition

STALL_SECONDS = 300  # Longer than any outside call may take.


def examine_worker(worker: Any, queue: str) -> Condition:
    """Of a Celery worker in this process."""
    from celery.worker import state  # Only workers load it.

    taken = [task for task in list(state.requests.values()) if task.delivery_info["routing_key"] == queue]
    starts = [task.time_start for task in taken if task.time_start is not None]
    backlog = len(taken) - len(starts)
    if worker.consumer.connection is None:
        return Condition("is not connected to the broker", backlog)
    if backlog and len(starts) >= worker.concurrency and time.time() - max(starts) > STALL_SECONDS:
        return Condition(f"has had every thread stuck for over {STALL_SECONDS // 60} min", backlog)
    return Condition(backlog=backlog)


def count_messages() -> dict[str, int]:
    """What waits in the broker. Empty if that does not answer."""
    with current_app.connection_for_read() as broker:
        try:
            channel: Any = broker.default_channel
            return {queue: channel.queue_declare(queue).message_count for queue in QUEUES}
        except broker.connection_errors + broker.channel_errors + (OperationalError,):
            return {}
