import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

LOOK_UP_LIFETIME = timedelta(minutes=5)

Value = TypeVar("Value")


class Memo:
    """Remembers look-ups. One thread fetches, and those that wait share its answer or its error."""

    def __init__(self, lifetime: timedelta = LOOK_UP_LIFETIME) -> None:
        self._lifetime = lifetime.total_seconds()
        self._lock = threading.Lock()
        self._entries: dict[Hashable, tuple[float, Future[Any]]] = {}

    def get(self, key: Hashable, fetch: Callable[[], Value]) -> Value:
        mine: Future[Value] = Future()
        with self._lock:
            expires_at, entry = self._entries.get(key, (0.0, mine))
            if entry is mine or (entry.done() and (entry.exception() or expires_at <= time.monotonic())):
                entry = mine
                self._entries[key] = time.monotonic() + self._lifetime, mine
        if entry is mine:
            try:
                mine.set_result(fetch())
            except BaseException as error:
                mine.set_exception(error)
                raise
        value: Value = entry.result()
        return value

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
