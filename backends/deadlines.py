"""Waiting only so long for calls that may hang. A call that is late goes on, and its answer is dropped."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

from backends.calls import backend_of, calling
from backends.errors import Unsure
from backends.models import Account
from backends.protocol import Backend
from backends.side_by_side import start
from dstackd.core.connections import without_connection

T = TypeVar("T")


class Deadline:
    def __init__(self, within: timedelta) -> None:
        self._seconds = within.total_seconds()
        self._at = time.monotonic() + self._seconds

    @property
    def has_passed(self) -> bool:
        return time.monotonic() >= self._at

    def wait_for(self, answer: Future[T]) -> T:
        """Raises what the call raised, or `Unsure` if it is late."""
        try:
            with without_connection():
                answer.exception(max(0.0, self._at - time.monotonic()))
        except TimeoutError:
            raise Unsure(f"No answer came within {self._seconds:g} s.") from None
        return answer.result()


def start_calling(account: Account, ask: Callable[[Backend[Any]], T]) -> Future[T]:
    def call() -> T:
        with calling(account) as backend:
            return ask(backend)

    backend_of(account)  # Making it takes the database.
    return start(call)
