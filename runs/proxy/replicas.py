"""A replica as one web process sees it: how busy it is, whether it answers, and its idle connections."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from uuid import UUID

from fleets.agent.visits.guests import CannotVisit
from fleets.doors import Doors
from runs.proxy.connections import Connection

CONNECT_SECONDS = 20
CHECK_SECONDS = 1.0  # Between checks, and for one to pass.
IDLE_SECONDS = 30
# Servers close idle connections, gunicorn after 2 s. A request that crosses that must be repeatable.
SAFE_IDLE_SECONDS = 1.0

Dial = asyncio.Task[Connection | str]  # The text says why there is no connection.


class Replica:
    def __init__(self, job_id: UUID, port: int, doors: Doors, on_let_go: Callable[[], None]) -> None:
        self.job_id, self._port, self._doors, self._on_let_go = job_id, port, doors, on_let_go
        self.busy = 0
        self.chosen_at = 0.0
        self.is_registered = True
        self.is_avoided = False  # Until a connection to it is made again.
        self._idle: deque[Connection] = deque()
        self._check: asyncio.Task[None] | None = None

    def hold(self) -> None:
        self.busy += 1
        self.chosen_at = time.monotonic()

    def release(self, connection: Connection | None = None) -> None:
        self.busy -= 1
        if connection is not None and connection.finish():
            self._idle.append(connection)
        if not self.is_registered and not self.busy:
            self._on_let_go()

    def take_idle(self, *, is_repeatable: bool) -> Connection | None:
        oldest = time.monotonic() - (IDLE_SECONDS if is_repeatable else SAFE_IDLE_SECONDS)
        while self._idle and not self.is_avoided:
            connection = self._idle.pop()
            if connection.problem is None and connection.used_at > oldest:
                return connection
            connection.close()
        return None

    def close_idle(self, *, older_than: float = 0) -> None:
        while self._idle and self._idle[0].used_at <= time.monotonic() - older_than:
            self._idle.popleft().close()

    def dial(self) -> Dial:
        return asyncio.create_task(self._connect())

    def check(self) -> None:
        """Find out beside the requests whether it can be reached."""
        if self._check is None or self._check.done():
            self._check = asyncio.create_task(self._try_connecting())

    async def _try_connecting(self) -> None:
        dial = self.dial()
        dial.add_done_callback(discard)
        await asyncio.wait([dial], timeout=CHECK_SECONDS)
        self.is_avoided |= not dial.done()
        await asyncio.wait([dial])
        await asyncio.sleep(CHECK_SECONDS)

    async def _connect(self) -> Connection | str:
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                streams = await self._doors.connect(self.job_id, self._port)
        except (CannotVisit, TimeoutError) as error:
            self.is_avoided = True
            return str(error) or "The job's host does not answer."
        self.is_avoided = False
        return Connection(*streams)


def discard(dial: Dial) -> None:
    """Cancelling it instead could leave an SSH channel open."""
    if not dial.cancelled() and isinstance(connection := dial.result(), Connection):
        connection.close()
