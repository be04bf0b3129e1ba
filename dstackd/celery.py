"""The Celery app. It carries wake-ups and nothing else: results, retries and due times live in rows."""

import logging
import time
from functools import cache
from typing import Any

from celery import Celery, Task
from celery.signals import task_received
from django.conf import settings
from django.db import InterfaceError, OperationalError

from dstackd.core.backlog import Backlog
from dstackd.core.connections import SHARED_CONNECTIONS, ConnectionPool
from dstackd.core.tallies import TASK_TIMES

logger = logging.getLogger(__name__)

_backlogs = {is_slow: Backlog() for is_slow in (False, True)}


@cache
def _connections(is_slow: bool) -> ConnectionPool:
    return ConnectionPool(SHARED_CONNECTIONS if is_slow else settings.WORKER_THREADS)


@task_received.connect
def _note_arrival(request: Any, **_: object) -> None:
    request.request_dict["received_at"] = time.monotonic()


class DatabaseTask(Task):  # type: ignore[type-arg]  # Only its stubs are generic.
    """Losing the database is no crash: a sweep repeats the work."""

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        is_slow = self.name in settings.CELERY_TASK_ROUTES
        received_at, work = self.request.get("received_at"), (self.name, *arguments)
        if received_at and not _backlogs[is_slow].begin(work, received_at=received_at, now=time.monotonic()):
            return
        with _connections(is_slow).lend():
            started_at, outcome = time.monotonic(), "failed"
            try:
                self.run(*arguments, **keywords)
                outcome = "ok"
            except (OperationalError, InterfaceError) as error:
                cause = str(error).partition("\n")[0]
                logger.warning(
                    "%s failed on the database, so the work waits for a sweep: %s", self.name, cause
                )
            finally:
                TASK_TIMES.observe(time.monotonic() - started_at, self.name, outcome)


def create_app() -> Celery:
    """Return a new app. An app consumes one set of queues, so each worker in a process has its own."""
    new: Celery = Celery(
        "dstackd",
        fixups=[],  # Celery's Django fix-up would reconnect to the database around every task.
        set_as_current=False,
        include=[
            "backends.tasks",
            "fleets.tasks",
            "fleets.audit.tasks",
            "fleets.gateways.tasks",
            "fleets.volumes.tasks",
            "runs.tasks",
            "dstackd.operations.tasks",
            "dstackd.usage.tasks",
            "dstackd.webhooks.tasks",
        ],
        task_cls=DatabaseTask,
    )
    new.config_from_object("django.conf:settings", namespace="CELERY")
    return new


app = create_app()
app.set_default()
