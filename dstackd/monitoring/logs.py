"""The log's two formats. The settings import this, so it needs nothing of Django."""

import json
import logging
import sys
import threading
from datetime import UTC, datetime
from types import TracebackType
from typing import Any

OWN_LOGGERS = ("dstackd", "backends", "fleets", "runs")

logger = logging.getLogger(__name__)


def logging_config(level: str, log_format: str) -> dict[str, Any]:
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {
            "plain": {"format": "%(asctime)s %(levelname)s %(name)s: %(message)s"},
            "json": {"()": "dstackd.monitoring.logs.JsonFormatter"},
        },
        "filters": {"one_line": {"()": "dstackd.monitoring.logs.WithoutTraceback"}},
        "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": log_format}},
        "root": {"handlers": ["stderr"], "level": "WARNING"},
        "loggers": {
            "django_celery_beat.schedulers": {"filters": ["one_line"]},
            "django": {"handlers": [], "level": "ERROR"},
            **{app: {"level": level} for app in OWN_LOGGERS},
        },
    }


class WithoutTraceback(logging.Filter):
    """For beat, which logs one for each try while the database is away."""

    def filter(self, record: logging.LogRecord) -> bool:
        record.msg, record.args, record.exc_info = record.getMessage().partition("\n")[0], None, None
        return True


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            "process": record.process,
            "thread": record.threadName,
        }
        if record.exc_info and record.exc_info[0]:
            line["traceback"] = self.formatException(record.exc_info)
        elif record.stack_info:
            line["traceback"] = record.stack_info
        return json.dumps(line)


def log_what_python_prints() -> None:
    """Warnings, and errors that nothing caught, would otherwise bypass the log."""
    logging.captureWarnings(True)
    sys.excepthook = _log_uncaught
    threading.excepthook = lambda crash: _log_uncaught(crash.exc_type, crash.exc_value, crash.exc_traceback)
    sys.unraisablehook = lambda crash: _log_uncaught(crash.exc_type, crash.exc_value, crash.exc_traceback)


def _log_uncaught(kind: type[BaseException], error: BaseException | None, _: TracebackType | None) -> None:
    if not issubclass(kind, SystemExit):
        logger.error("Nothing caught this error", exc_info=error)
