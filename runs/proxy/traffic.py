"""Telling the autoscaler of requests, and holding those that find their service at zero."""

import asyncio
from collections import Counter
from contextlib import suppress
from uuid import UUID

from django.conf import settings
from django.db import DatabaseError, InterfaceError
from django.utils import timezone

from dstackd.core.async_database import in_database
from fleets.traffic import record_requests
from runs.proxy.routes import Route

FLUSH_SECONDS = 1.0
MAX_WAITING = 1000  # For one service.


class Traffic:
    def __init__(self) -> None:
        self._counts, self._waiting = Counter[UUID](), Counter[UUID]()
        self._has_news, self._is_urgent = asyncio.Event(), asyncio.Event()
        self._task = asyncio.create_task(self._keep_flushing())

    def count(self, route: Route) -> None:
        if route.record.has_scaling:
            self._counts[route.record.run_id] += 1
            self._has_news.set()

    def require_room(self, route: Route) -> None:
        if self._waiting[route.record.run_id] >= MAX_WAITING:
            raise route.unavailable(f"is starting, and {MAX_WAITING:,} requests wait for it already")

    async def wake(self, route: Route) -> None:
        run_id, limit = route.record.run_id, settings.WAKE_TIME_LIMIT.total_seconds()
        if run_id not in self._waiting:
            self._has_news.set()
            self._is_urgent.set()
        self._waiting[run_id] += 1
        try:
            async with asyncio.timeout(limit):
                await route.is_settled.wait()
        except TimeoutError:
            raise route.unavailable(f"was woken, but had no ready replica within {limit:.0f} s") from None
        finally:
            self._waiting -= Counter([run_id])

    async def flush(self) -> None:
        counts, self._counts = self._counts, Counter()
        if counts or self._waiting:
            # Counts that are lost stay so. Added to a later second, they would look like a rush.
            with suppress(DatabaseError, InterfaceError):
                await in_database(record_requests, counts, unserved=set(self._waiting), now=timezone.now())

    async def _keep_flushing(self) -> None:
        while True:
            if not self._waiting:
                await self._has_news.wait()
            with suppress(TimeoutError):
                async with asyncio.timeout(FLUSH_SECONDS):
                    await self._is_urgent.wait()
            self._has_news.clear()
            self._is_urgent.clear()
            await self.flush()
