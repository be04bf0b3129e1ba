import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

T = TypeVar("T")


class Memo:
    """Keeps look-ups for a while. One thread fetches and the others share its outcome. No failure is kept."""

    def __init__(self, lifetime: timedelta) -> None:
        self._seconds = lifetime.total_seconds()
        self._guard = threading.Lock()
        self._entries: dict[Hashable, tuple[float, Future[Any]]] = {}

    def get(self, key: Hashable, fetch: Callable[[], T]) -> T:
        mine: Future[T] = Future()
        with self._guard:
            expires_at, outcome = self._entries.get(key, (0, mine))
            if outcome is mine or (
                outcome.done() and (outcome.exception() or expires_at <= time.monotonic())
            ):
                outcome = mine
                self._entries[key] = (time.monotonic() + self._seconds, mine)
        if outcome is mine:
            try:
                mine.set_result(fetch())
            except BaseException as error:  # noqa: BLE001 - Every thread that waits raises it.
                mine.set_exception(error)
        value: T = outcome.result()
        return value

    def clear(self) -> None:
        with self._guard:
            self._entries.clear()
