"""The Celery app. It carries wake-ups and nothing else: results, retries and due times live in rows."""

from celery import Celery
from celery.signals import task_prerun
from django.db import close_old_connections


def create_app() -> Celery:
    """Return a new app. An app consumes one set of queues, so each worker in a process has its own."""
    # Celery's Django fix-up would reconnect to the database around every task.
    new = Celery("dstackd", fixups=[], set_as_current=False, include=["fleets.tasks", "runs.tasks"])
    new.config_from_object("django.conf:settings", namespace="CELERY")
    return new


@task_prerun.connect
def drop_broken_connections(**_: object) -> None:
    close_old_connections()


app = create_app()
app.set_default()
