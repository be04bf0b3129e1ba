import logging

from django.apps import AppConfig
from django.conf import settings

from dstackd.core.tallies import stepping
from dstackd.monitoring.logs import log_what_python_prints


class MonitoringConfig(AppConfig):
    name = "dstackd.monitoring"

    def ready(self) -> None:
        from dstackd.monitoring.run_steps import note_step
        from runs.models import Run

        stepping.connect(note_step, sender=Run)
        if settings.SENTRY_DSN:
            from dstackd.monitoring.sentry import SentryHandler  # Without a DSN, the SDK is never loaded.

            logging.getLogger().addHandler(SentryHandler(settings.SENTRY_DSN))
        if settings.SENTRY_DSN or settings.LOG_FORMAT == "json":
            log_what_python_prints()
