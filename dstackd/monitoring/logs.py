from typing import Any


def logging_config(level: str, log_format: str) -> dict[str, Any]:
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"plain": {"format": "%(asctime)s %(levelname)s %(name)s: %(message)s"}},
        "filters": {"one_line": {"()": "dstackd.log_filters.WithoutTraceback"}},
        "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "plain"}},
        "root": {"handlers": ["stderr"], "level": "WARNING"},
        "loggers": {
            "paramiko": {"level": "CRITICAL"},  # It logs a traceback for each host that is away.
            **{name: {"filters": ["one_line"]} for name in ("celery.beat", "django_celery_beat.schedulers")},
            "django": {"handlers": [], "level": "ERROR"},
            **{app: {"level": level} for app in ("dstackd", "backends", "fleets", "runs")},
        },
    }
