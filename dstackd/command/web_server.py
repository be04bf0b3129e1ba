import asyncio
from contextlib import suppress

import uvicorn


class WebServer(uvicorn.Server):
    """uvicorn's own wakes ten times a second to see whether it should stop. This one is told."""

    _wake: tuple[asyncio.AbstractEventLoop, asyncio.Event] | None = None

    def stop(self) -> None:
        """From any thread."""
        self.should_exit = True
        if self._wake is not None:
            loop, woken = self._wake
            with suppress(RuntimeError):  # Its loop has ended.
                loop.call_soon_threadsafe(woken.set)

    async def main_loop(self) -> None:
        woken = asyncio.Event()
        self._wake = asyncio.get_running_loop(), woken
        while not await self.on_tick(0):  # Tick 0 renews the `Date` header.
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await woken.wait()
