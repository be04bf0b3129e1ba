"""Celery's consumer, which by itself would wait longer and longer, up to 30 s, for a broker that is away."""

import logging
from typing import Any

from celery.worker import consumer

RETRY_SECONDS = 1
BLOCKING_SECONDS = 5  # Of one call that waits for a message in Redis. kombu would call every second.

logger = logging.getLogger(__name__)


class Consumer(consumer.Consumer):
    def ensure_connected(self, conn: Any) -> Any:
        causes: set[str] = set()

        def warn_once(error: Exception, _: float) -> None:
            if str(error) not in causes:
                causes.add(str(error))
                logger.warning("The worker waits for the broker: %s", error)

        conn.transport.brpop_timeout = BLOCKING_SECONDS  # Its option for this also adds a sleep.
        conn.ensure_connection(warn_once, interval_start=RETRY_SECONDS, interval_step=0)
        return super().ensure_connected(conn)
