import time
from contextlib import suppress
from queue import Empty, SimpleQueue
from uuid import UUID

from fleets.agent.protocol import MAX_CHUNK_BYTES
from fleets.link.reports import Output, Pong, Report, Samples
from fleets.link.session import Closed, Session

MAX_BATCH = 500
ROUTINE_SECONDS = 0.1

News = tuple[Session, Report | Closed] | list[UUID]  # The list names instances whose intent has changed.


class Inbox:
    """Hands the link its news in batches. Most of what a turn costs does not depend on its size."""

    def __init__(self, routine_seconds: float = ROUTINE_SECONDS) -> None:
        self._queue: SimpleQueue[News] = SimpleQueue()
        self._routine_seconds = routine_seconds
        self._routine_at = 0.0

    def put(self, news: News) -> None:
        self._queue.put(news)

    def collect(self, *, until: float) -> list[News]:
        """Wait for news, at most `until` then on the monotonic clock.

        Samples and a trickle of output make at most one batch in `routine_seconds`. All else is urgent.
        """
        batch: list[News] = []
        output_bytes = 0
        with suppress(Empty):
            while len(batch) < MAX_BATCH:
                batch.append(news := self._queue.get(timeout=max(0.0, until - time.monotonic())))
                report = None if isinstance(news, list) else news[1]
                output_bytes += report.size if isinstance(report, Output) else 0
                # An agent with much to send would stall, with its window waiting here.
                is_routine = isinstance(report, Output | Samples | Pong) and output_bytes < MAX_CHUNK_BYTES
                until = min(until, self._routine_at) if is_routine else 0.0
        if batch:
            self._routine_at = time.monotonic() + self._routine_seconds
        return batch
