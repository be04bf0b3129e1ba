"""The ORM, for code on an event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

from dstackd.core.liveness import refresh_connection

P = ParamSpec("P")
Result = TypeVar("Result")

_threads = ThreadPoolExecutor(2, thread_name_prefix="database")  # Each keeps its connection.


async def in_database(function: Callable[P, Result], *arguments: P.args, **keywords: P.kwargs) -> Result:
    def call() -> Result:
        refresh_connection()
        return function(*arguments, **keywords)

    return await asyncio.wrap_future(_threads.submit(call))
