"""A process with the server's settings that warns, and crashes in a request, a task and two threads."""

import logging
import os
import sys
import threading
import warnings
from uuid import UUID

import django
from django.conf import settings
from django.test import Client
from django.urls import path

from dstackd.command.shutdown import Shutdown

SECRET = os.environ["SECRET"]


def crash(*_, **__):
    password = SECRET
    try:
        int(password)
    except ValueError as error:
        raise RuntimeError(f"{password}\nsecond line") from error


urlpatterns = [path("api/<str:word>", crash)]


def main():
    shutdown = Shutdown()
    django.setup()
    from dstackd.celery import app

    print("sentry_sdk" in sys.modules)
    if sentry := sys.modules.get("dstackd.monitoring.sentry"):
        sentry.FLUSH_SECONDS = 60
    settings.ROOT_URLCONF = __name__
    warnings.warn("Mind the gap", stacklevel=1)
    logging.getLogger("runs").warning("Only a warning about %s", "ü\udcff\n")
    logging.getLogger("runs").error("No good: %s in %s", SECRET, UUID(int=1))
    client = Client(raise_request_exception=False, headers={"Authorization": f"Bearer {SECRET}"})
    client.post(f"/api/{SECRET}?key={SECRET}", {"value": SECRET})
    app.task(name="crash")(crash).apply([SECRET])
    thread = threading.Thread(target=crash, name="stray")
    thread.start()
    thread.join()
    shutdown.spawn("vital", crash)
    shutdown.exit(shutdown.wait())


if __name__ == "__main__":
    main()
