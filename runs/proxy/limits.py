"""`rate_limits`, as nginx applies `limit_req` with `nodelay`: `burst` requests may come ahead of `rps`."""

import asyncio
import hashlib
import math
import posixpath
import re
import time
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote

from django.conf import settings

from dstackd.core.coordination import Unavailable, coordinator
from runs.proxy.callers import Caller
from runs.proxy.failures import Failure
from runs.proxy.routes import Route
from runs.specs.rate_limits import HeaderKey, RateLimit

MAX_BUCKETS = 100_000
_ROUNDING_SECONDS = 1e-5
_ALONE_SECONDS = 5  # After Redis has failed.


def limits_for(limits: Sequence[RateLimit], raw_path: bytes) -> list[RateLimit]:
    """The one with the longest prefix. A service may or may not resolve `..`, so both readings count."""
    path = re.sub("/+", "/", unquote(raw_path.decode("latin-1")))
    resolved = posixpath.normpath(path).rstrip("/") + ("/" if path.endswith(("/", "/.", "/..")) else "")
    found = {}
    for reading in (path, resolved):
        if matching := [limit for limit in limits if reading.startswith(unquote(limit.prefix))]:
            longest = max(matching, key=lambda limit: len(unquote(limit.prefix)))
            found[longest.prefix] = longest
    return list(found.values())


class Buckets:
    """This process's own. A bucket is the time at which it is full again."""

    def __init__(self, capacity: int = MAX_BUCKETS) -> None:
        self._capacity, self._full_at = capacity, OrderedDict[str, float]()

    def wait_for(self, key: str, limit: RateLimit, *, now: float) -> float:
        return self._full_at.get(key, now) - now - limit.burst / limit.rps

    def take(self, key: str, limit: RateLimit, *, now: float) -> None:
        self._full_at[key] = max(self._full_at.pop(key, now), now) + 1 / limit.rps
        if len(self._full_at) > self._capacity:
            self._full_at.popitem(last=False)


class RateLimiter:
    """Redis has the buckets that all web processes share. Those here spare it floods, and stand in for it."""

    def __init__(self) -> None:
        self._buckets = Buckets()
        self._threads = ThreadPoolExecutor(4, thread_name_prefix="limits")
        self._alone_until = math.inf if settings.REDIS_URL is None else 0.0

    async def admit(self, route: Route, caller: Caller, raw_path: bytes) -> None:
        for limit in limits_for(route.record.configuration.rate_limits, raw_path):
            whose = f"{route.record.run_id} {limit.prefix} ".encode() + _key_of(caller, limit)
            wait = await self._take(hashlib.sha256(whose).hexdigest()[:32], limit)
            if wait > _ROUNDING_SECONDS:
                raise Failure(
                    429,
                    f"Service '{route.name}' takes {limit.rps:g} requests a second under {limit.prefix}, "
                    f"with a burst of {limit.burst}. Try again later.",
                    [(b"retry-after", b"%d" % math.ceil(wait))],
                )

    async def _take(self, key: str, limit: RateLimit) -> float:
        wait = self._buckets.wait_for(key, limit, now=time.monotonic())
        if wait <= _ROUNDING_SECONDS and time.monotonic() > self._alone_until:
            shared = await asyncio.wrap_future(self._threads.submit(self._take_shared, key, limit))
            wait = self._buckets.wait_for(key, limit, now=time.monotonic()) if shared is None else shared
        if wait <= _ROUNDING_SECONDS:
            self._buckets.take(key, limit, now=time.monotonic())
        return wait

    def _take_shared(self, key: str, limit: RateLimit) -> float | None:
        if time.monotonic() > self._alone_until:
            every = max(1 / limit.rps, 1e-6)  # Redis's clock has no finer steps.
            try:
                return coordinator().book_turn(
                    f"rate:{key}", "", every=every, burst=limit.burst + 1, within=_ROUNDING_SECONDS
                )
            except Unavailable:
                self._alone_until = time.monotonic() + _ALONE_SECONDS
        return None


def _key_of(caller: Caller, limit: RateLimit) -> bytes:
    if not isinstance(limit.key, HeaderKey):
        return caller.address.encode()
    name = limit.key.header.lower().encode()
    value = caller.headers.get(name, b"")
    if name == b"authorization":  # Only the last is passed on, and one token can be written in many ways.
        return " ".join(value.decode("latin-1").lower().split()).encode()
    # The service might read another than the one that is counted. Some servers read `_` as `-`.
    if [sent.replace(b"_", b"-") for sent, _ in caller.scope["headers"]].count(name.replace(b"_", b"-")) > 1:
        raise Failure(400, f"Send the header `{limit.key.header}` only once. A rate limit counts by it.")
    return value
