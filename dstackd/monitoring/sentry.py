"""Sends logged errors to Sentry. Every crash is logged, whether of a request, a task or a thread.

An event is built here from an allow-list, and none of the SDK's integrations is on. Of the program's values
it has only rows' ids: any other may be a secret.
"""

import linecache
import logging
import traceback
from importlib.metadata import version
from types import FrameType
from typing import Any
from uuid import UUID

from sentry_sdk import Client
from sentry_sdk.utils import BadDsn

from dstackd.core.errors import CannotStart
from dstackd.monitoring.error_texts import HIDDEN, safe_text
from dstackd.monitoring.logs import OWN_LOGGERS

FLUSH_SECONDS = 2
MAX_CAUSES = 10


class SentryHandler(logging.Handler):
    def __init__(self, dsn: str) -> None:
        super().__init__(logging.ERROR)
        try:
            self.client = Client(
                dsn,
                release=f"dstackd@{version('dstackd')}",
                default_integrations=False,
                auto_enabling_integrations=False,
                auto_session_tracking=False,
                attach_stacktrace=False,
                enable_backpressure_handling=False,
            )
        except (BadDsn, ValueError):
            raise CannotStart("DSTACKD_SENTRY_DSN must look like https://KEY@sentry.example.com/1.") from None

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        if error is None and not _is_own(record.name):
            return  # Such as Django's line for each 503. Without its text it would say nothing.
        event: Any = {"level": "error", "logger": record.name, "tags": _tags(record)}
        if _is_own(record.name):
            event["logentry"] = {"message": str(record.msg), "params": _blanks(record)}
        if error is not None:
            event["exception"] = {"values": [_describe(cause) for cause in _causes(error)]}
        self.client.capture_event(event)
        if record.name.startswith("dstackd.command."):  # The process is about to end.
            self.client.flush(FLUSH_SECONDS)


def _is_own(module: str) -> bool:
    return module.partition(".")[0] in OWN_LOGGERS


def _blanks(record: logging.LogRecord) -> list[str]:
    return [str(value) if isinstance(value, UUID) else HIDDEN for value in record.args or ()]


def _tags(record: logging.LogRecord) -> dict[str, str]:
    tags = {"thread": record.threadName or ""}
    if match := getattr(getattr(record, "request", None), "resolver_match", None):
        tags["route"] = match.route
    if record.name == "celery.app.trace" and (task := getattr(record, "data", {}).get("name")):
        tags["task"] = task
    return tags


def _causes(error: BaseException | None) -> list[BaseException]:
    """The earliest first."""
    chain: list[BaseException] = []
    while error is not None and len(chain) < MAX_CAUSES:
        chain.insert(0, error)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return chain


def _describe(error: BaseException) -> dict[str, Any]:
    frames = [_frame(frame, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    kind = type(error)
    described: dict[str, Any] = {"type": kind.__name__, "module": kind.__module__, "value": safe_text(error)}
    return described | ({"stacktrace": {"frames": frames}} if frames else {})


def _frame(frame: FrameType, line: int) -> dict[str, Any]:
    module, path = str(frame.f_globals.get("__name__", "")), frame.f_code.co_filename
    return {
        "module": module,
        "filename": path,
        "function": frame.f_code.co_qualname,
        "lineno": line,
        "context_line": linecache.getline(path, line or 0).rstrip(),
        "in_app": _is_own(module),
    }
