"""Holds the requests that wait for runs. However many they are, one query looks at all that have news."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from uuid import UUID

from django.db import DatabaseError, InterfaceError
from uvicorn._types import ASGIReceiveCallable, ASGISendCallable

from dstackd.core.async_database import in_database
from dstackd.core.coordination import coordinator
from dstackd.core.nudges import Channel
from runs.api.waiting import Wait
from runs.models import Run
from runs.proxy.client_connections import ClientConnection

REREAD_SECONDS = 3  # In case a wake-up was lost.

logger = logging.getLogger(__name__)


async def sit_out(wait: Wait, receive: ASGIReceiveCallable, send: ASGISendCallable) -> bool:
    """Return when it is time to answer, and whether the client is still there."""
    connection: ClientConnection | None = send.__self__.transport.get_protocol()  # type: ignore[attr-defined]
    if connection is None:
        return False
    with _watch(asyncio.get_running_loop()).follow(wait) as over:
        leaving = asyncio.ensure_future(receive())  # The body has been read, so only that is left to tell.
        endings = [leaving, *(asyncio.create_task(event.wait()) for event in (over, connection.stopping))]
        try:
            await asyncio.wait(endings, timeout=wait.body.timeout, return_when=asyncio.FIRST_COMPLETED)
            return not leaving.done()
        finally:
            for ending in endings:
                ending.cancel()


@cache
def _watch(loop: asyncio.AbstractEventLoop) -> "_Watch":
    return _Watch(loop)


class _Watch:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._waits: defaultdict[UUID, dict[asyncio.Event, Wait]] = defaultdict(dict)
        self._in_doubt: set[UUID] = set()
        self._news = asyncio.Event()
        self._reread: asyncio.TimerHandle | None = None
        self._task = asyncio.create_task(self._keep_looking())

    @contextmanager
    def follow(self, wait: Wait) -> Iterator[asyncio.Event]:
        """The event is set once the wait is over."""
        over = asyncio.Event()
        self._waits[wait.run_id][over] = wait
        self._doubt([wait.run_id])  # It may have changed since the request looked.
        self._reread = self._reread or self._loop.call_later(REREAD_SECONDS, self._doubt_all)
        try:
            yield over
        finally:
            del self._waits[wait.run_id][over]
            if not self._waits[wait.run_id]:
                del self._waits[wait.run_id]

    def _hear(self, message: str) -> None:
        if self._waits and (awaited := [key for key in map(UUID, message.split()) if key in self._waits]):
            self._loop.call_soon_threadsafe(self._doubt, awaited)

    def _doubt(self, run_ids: Collection[UUID]) -> None:
        self._in_doubt.update(run_ids)
        self._news.set()

    def _doubt_all(self) -> None:
        self._reread = self._loop.call_later(REREAD_SECONDS, self._doubt_all) if self._waits else None
        self._doubt(self._waits)

    async def _keep_looking(self) -> None:
        unsubscribe = await asyncio.to_thread(coordinator().subscribe, Channel.RUNS, self._hear)
        try:
            while await self._news.wait():
                self._news.clear()
                try:
                    await self._look()
                except (DatabaseError, InterfaceError):
                    pass  # The next rereading makes up for it.
                except Exception:  # Every later wait depends on this task.
                    logger.exception("Looking at the awaited runs failed")
        finally:
            unsubscribe()

    async def _look(self) -> None:
        # Only those from before the query. A later one may know of a later version than it will find.
        waits = {run_id: dict(self._waits[run_id]) for run_id in self._in_doubt & self._waits.keys()}
        self._in_doubt.clear()
        runs = await in_database(_load, list(waits))
        for run_id, waiting in waits.items():
            for over, wait in waiting.items():
                if run_id not in runs or wait.body.is_met_by(runs[run_id]):
                    over.set()


def _load(run_ids: list[UUID]) -> dict[UUID, Run]:
    return Run.objects.only("version", "status", "finished_at").in_bulk(run_ids)
