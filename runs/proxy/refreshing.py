"""Keeping a copy of something in the database fresh, at a cost that no flood of requests can raise."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress

from django.db import DatabaseError, InterfaceError

INTERVAL_SECONDS = 3.0
_STALE_SECONDS = 8.0  # Well within a heartbeat's life.
_LEAST_PAUSE_SECONDS = 0.02
_PAUSE_PER_SECOND_OF_WORK = 4
_PATIENCE_SECONDS = 3

logger = logging.getLogger(__name__)


class Refresher:
    """Calls `load` on demand, one at a time, and at intervals for as long as `is_in_use`."""

    def __init__(
        self, load: Callable[[], Coroutine[None, None, None]], is_in_use: Callable[[], bool]
    ) -> None:
        self._load, self._is_in_use = load, is_in_use
        self._loaded_at = self._failed_at = -math.inf
        self._is_wanted = asyncio.Event()
        self._next = asyncio.Event()  # Set once the load that starts next is over.
        self._task = asyncio.create_task(self._run())

    @property
    def is_stale(self) -> bool:
        return time.monotonic() - self._loaded_at > _STALE_SECONDS

    @property
    def is_failing(self) -> bool:
        """A failure from before the process was frozen says nothing of now."""
        return time.monotonic() - self._failed_at < INTERVAL_SECONDS + 1

    def ask(self) -> None:
        self._is_wanted.set()

    async def refresh(self) -> None:
        """Wait for a load that starts after now, unless the database is away."""
        self.ask()
        if not self.is_failing:
            await self._next.wait()

    async def _run(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(INTERVAL_SECONDS):
                    await self._is_wanted.wait()
            if self._is_wanted.is_set() or self._is_in_use():
                began = time.monotonic()
                await self._take_turn(began)
                pause = (time.monotonic() - began) * _PAUSE_PER_SECOND_OF_WORK
                await asyncio.sleep(min(max(pause, _LEAST_PAUSE_SECONDS), 0.5))

    async def _take_turn(self, began: float) -> None:
        self._is_wanted.clear()
        over, self._next = self._next, asyncio.Event()
        loading, seconds = asyncio.create_task(self._load()), 0
        # Counted in steps, so that a time in which this process was frozen is not held against the database.
        while not (await asyncio.wait([loading], timeout=1))[0]:
            if (seconds := seconds + 1) >= _PATIENCE_SECONDS:
                self._failed_at = time.monotonic()
                over.set()
                self._next.set()
                self._next = asyncio.Event()
        if (error := loading.exception()) is None:
            self._loaded_at, self._failed_at = began, -math.inf
        else:
            if not isinstance(error, DatabaseError | InterfaceError):
                logger.error("The proxy cannot refresh its cache", exc_info=error)
            elif not self.is_failing:
                logger.warning("The proxy serves from its cache, as the database is away: %s", error)
            self._failed_at = time.monotonic()
        over.set()
