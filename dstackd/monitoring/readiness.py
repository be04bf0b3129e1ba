"""`GET /readiness`. Anyone may ask, so it says only which part failed."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor

from django.db import connection
from pydantic_core import to_json
from uvicorn._types import ASGIReceiveCallable, ASGISendCallable, HTTPScope

from dstackd.monitoring.health import Check, check_beat, check_database, check_redis
from runs.proxy.hosts import is_services_host

PATIENCE_SECONDS = 2.0

Verdicts = dict[str, str]
Application = Callable[[HTTPScope, ASGIReceiveCallable, ASGISendCallable], Awaitable[None]]


class _Probe:
    """Askers share the try that is under way, so a part that hangs costs one thread, and nobody's time."""

    def __init__(self, look: Callable[[], Verdicts], if_silent: Verdicts) -> None:
        self._look, self._if_silent = look, if_silent
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="probe")
        self._guard = threading.Lock()
        self._latest: tuple[Future[Verdicts], float] | None = None

    def start(self) -> Callable[[], Verdicts]:
        """Return what waits for the result."""
        with self._guard:
            if self._latest is None or self._latest[0].done():
                self._latest = self._thread.submit(self._look), time.monotonic() + PATIENCE_SECONDS
            future, deadline = self._latest

        def wait() -> Verdicts:
            try:
                return future.result(max(deadline - time.monotonic(), 0))
            except TimeoutError:
                return self._if_silent

        return wait


def _look_at_database() -> Verdicts:
    try:
        database, alive = check_database()
    finally:
        connection.close()
    return {"database": _word(database), "beat": _word(check_beat(alive)) if database.is_ok else "unknown"}


def _word(check: Check) -> str:
    return "ok" if check.is_ok else "failed"


_PROBES = (
    _Probe(_look_at_database, {"database": "failed", "beat": "unknown"}),
    _Probe(lambda: {"redis": _word(check_redis())}, {"redis": "failed"}),
)
_askers = ThreadPoolExecutor(8, thread_name_prefix="readiness")


def find_readiness() -> tuple[int, bytes]:
    """The reply's status and JSON."""
    waits = [probe.start() for probe in _PROBES]
    checks = {name: verdict for wait in waits for name, verdict in wait().items()}
    is_ready = set(checks.values()) == {"ok"}
    return 200 if is_ready else 503, to_json(
        {"status": "ready" if is_ready else "not ready", "checks": checks}
    )


def with_readiness(application: Application) -> Application:
    """Answer ahead of Django, whose threads all hang when the database does."""

    async def dispatch(scope: HTTPScope, receive: ASGIReceiveCallable, send: ASGISendCallable) -> None:
        is_asked = scope["path"] == "/readiness" and scope["method"] in ("GET", "HEAD")
        if not is_asked or is_services_host(dict(scope["headers"]).get(b"host", b"")):
            return await application(scope, receive, send)
        status, content = await asyncio.wrap_future(_askers.submit(find_readiness))
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(content))]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        return await send({"type": "http.response.body", "body": content})

    return dispatch
