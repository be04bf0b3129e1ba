"""Celery's broker inside an embedded server: kombu's memory transport, waiting instead of polling."""

import threading
from typing import Any

from kombu.transport import memory

_arrival = threading.Condition()


class Channel(memory.Channel):
    def _put(self, queue: str, message: Any, **options: Any) -> None:
        with _arrival:
            super()._put(queue, message, **options)
            _arrival.notify_all()

    def has_work(self) -> bool:
        return any(self._size(queue) for queue in self._active_queues)


class Transport(memory.Transport):
    Channel = Channel
    channels: list[Any]

    def drain_events(self, connection: Any, timeout: float | None = None, **_: Any) -> None:
        with _arrival:
            if not _arrival.wait_for(lambda: any(channel.has_work() for channel in self.channels), timeout):
                raise TimeoutError
        super().drain_events(connection, timeout=timeout)
