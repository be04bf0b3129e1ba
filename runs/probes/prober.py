"""Runs the probes that are due. Every worker has one, on an event loop of its own."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING
from uuid import UUID

from django.db import DatabaseError, InterfaceError
from django.utils import timezone

from dstackd.core.async_database import in_database
from dstackd.core.coordination import coordinator
from dstackd.core.nudges import Channel
from runs.probes.claims import LEASE, Claim, claim_due, next_due_at, probed_job_ids, renew, settle

if TYPE_CHECKING:
    from fleets.doors import Doors

REREAD_SECONDS = 5
IDLE_SECONDS = 60  # With nothing to probe. The sweep of the runs makes up for a lost wake-up.
BREATH_SECONDS = 0.02  # Between rounds, so that wake-ups merge, and a locked row is not asked for in a spin.
TIDYING_SECONDS = 30
RENEWAL_SECONDS = LEASE.total_seconds() / 4

logger = logging.getLogger(__name__)


def run_prober(local_machine_id: UUID | None) -> None:
    """Never returns. Each worker gives it a thread."""
    asyncio.run(Prober(local_machine_id).run())


class Prober:
    def __init__(self, machine_id: UUID | None) -> None:
        self._machine_id = machine_id
        self._woken = asyncio.Event()
        self._tries: set[asyncio.Task[None]] = set()
        self._doors: Doors | None = None
        self._tidied_at = time.monotonic()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()

        def wake(_: str) -> None:
            loop.call_soon_threadsafe(self._woken.set)

        unsubscribe = coordinator().subscribe(Channel.PROBES, wake)
        try:
            while True:
                self._woken.clear()
                pause: float = REREAD_SECONDS
                with _surviving():
                    pause = await self._start_due()
                    await self._tidy()
                await asyncio.sleep(BREATH_SECONDS)
                with suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await self._woken.wait()
        finally:
            unsubscribe()

    async def _start_due(self) -> float:
        """Return the seconds until it should look again."""
        if (due_at := await in_database(next_due_at, self._machine_id)) is None:
            return IDLE_SECONDS
        if (left := (due_at - timezone.now()).total_seconds()) > 0:
            return min(left, REREAD_SECONDS)
        for claim in await in_database(lambda: claim_due(timezone.now(), self._machine_id)):
            task = asyncio.create_task(self._try(claim))
            self._tries.add(task)
            task.add_done_callback(self._tries.discard)
        return 0

    async def _try(self, claim: Claim) -> None:
        # Loaded here, as a server without services has no use for asyncssh.
        from fleets.doors import Doors
        from runs.probes.attempts import attempt

        self._doors = self._doors or Doors()
        finding = asyncio.create_task(attempt(self._doors, claim))
        try:
            with _surviving():
                while not (await asyncio.wait([finding], timeout=RENEWAL_SECONDS))[0]:
                    if not await in_database(lambda: renew(claim, timezone.now())):
                        return
                await in_database(lambda: settle(claim, finding.result(), timezone.now()))
        finally:
            finding.cancel()
            self._woken.set()

    async def _tidy(self) -> None:
        """Hang up on hosts that have nothing left to probe."""
        if self._doors is not None and time.monotonic() - self._tidied_at > TIDYING_SECONDS:
            self._tidied_at = time.monotonic()
            self._doors.forget_all_but(await in_database(probed_job_ids))


@contextmanager
def _surviving() -> Iterator[None]:
    """A claim that is dropped lapses, and its probe is tried again."""
    try:
        yield
    except (DatabaseError, InterfaceError) as error:
        logger.warning("Probes wait for the database: %s", error)
    except Exception:
        logger.exception("A probe failed to run")
