"""The event loop on which a process talks to hosts.

With threads for each connection, a pause of the interpreter left hundreds of them fighting for it.
"""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

MAX_LOOKUPS = 128  # Of names at one time. Each takes a thread, for long if a name server is away.

Result = TypeVar("Result")

_starting = threading.Lock()


def start(work: Coroutine[None, None, Result]) -> Future[Result]:
    with _starting:
        loop = _loop()
    return asyncio.run_coroutine_threadsafe(work, loop)


def call_soon(callback: Callable[[], object]) -> None:
    """Only after a `start`."""
    _loop().call_soon_threadsafe(callback)


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(MAX_LOOKUPS, "lookup"))
    threading.Thread(target=loop.run_forever, name="wire", daemon=True).start()
    return loop
