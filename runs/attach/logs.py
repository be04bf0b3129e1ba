"""`/logs_ws`, which an attached client reads. It comes from the stored log, so an ended job has it too."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from urllib.parse import parse_qs, urlsplit
from uuid import UUID

from django.db import DatabaseError, InterfaceError
from websockets.http11 import Request

from dstackd.core.async_database import in_database
from dstackd.core.coordination import coordinator
from dstackd.core.nudges import Channel
from dstackd.core.streams import Reader, Writer
from fleets.output import read_output
from runs.attach.websocket import WebSocket
from runs.models import Job

LOGS_PORT = 10999
REREAD_SECONDS = 3  # In case a wake-up was lost.
_FIRST_PAUSE_SECONDS = 0.02
_PIECES = 16


class OutputNews:
    """Wakes those who follow a job when a link has stored more of it."""

    def __init__(self) -> None:
        self._followers: defaultdict[str, set[asyncio.Event]] = defaultdict(set)
        self._loop = asyncio.get_running_loop()
        coordinator().subscribe(Channel.OUTPUT, self._hear)

    @contextmanager
    def follow(self, job_id: UUID) -> Iterator[asyncio.Event]:
        key, news = str(job_id), asyncio.Event()
        self._followers[key].add(news)
        try:
            yield news
        finally:
            self._followers[key].remove(news)
            if not self._followers[key]:
                del self._followers[key]

    def _hear(self, message: str) -> None:
        for key in message.split():
            if key in self._followers:
                self._loop.call_soon_threadsafe(self._wake, key)

    def _wake(self, key: str) -> None:
        for news in self._followers.get(key, ()):
            news.set()


async def serve_logs(job_id: UUID, news: OutputNews, reader: Reader, writer: Writer) -> bool:
    """Return whether the client has had the log to its end."""
    socket = WebSocket(reader, writer)
    if (request := await socket.read_request()) is None:
        return False
    try:
        after = _start_time(request)
    except ValueError as error:
        socket.reject(str(error))
        return False
    return socket.accept(request) and await socket.send_all(_follow(job_id, news, after))


def _start_time(request: Request) -> datetime | None:
    url = urlsplit(request.path)
    if url.path != "/logs_ws":
        raise ValueError("This port has only /logs_ws.")
    for text in parse_qs(url.query).get("start_time", ()):
        moment = datetime.fromisoformat(text)
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return None


@dataclass(frozen=True)
class _Progress:
    pieces: list[bytes]
    offset: int
    has_more: bool = False
    has_ended: bool = False
    is_over: bool = False


async def _follow(job_id: UUID, news: OutputNews, after: datetime | None) -> AsyncGenerator[bytes, None]:
    offset, pause = 0, _FIRST_PAUSE_SECONDS
    with news.follow(job_id) as woken:
        while True:
            woken.clear()
            try:
                progress = await in_database(_read_on, job_id, offset, after)
            except (DatabaseError, InterfaceError):
                progress = _Progress([], offset)
            for piece in progress.pieces:
                yield piece
            if progress.is_over:
                return
            offset = progress.offset
            if progress.has_ended:  # No wake-up tells that the run's loop has caught up.
                await asyncio.sleep(pause)
                pause = min(2 * pause, 1)
            elif not progress.has_more:
                with suppress(TimeoutError):
                    await asyncio.wait_for(woken.wait(), REREAD_SECONDS)


def _read_on(job_id: UUID, offset: int, after: datetime | None) -> _Progress:
    """It is over with the job's whole replica, since the client then waits only 30 s for the run's end."""
    columns = ("allocation__output_size", "allocation__ending", "run_id", "replica_num", "submission_num")
    size, ending, run_id, replica_num, submission_num = Job.objects.values_list(*columns).get(id=job_id)
    if offset < size and (
        pieces := read_output(job_id, from_offset=offset, after=after, limit=_PIECES).pieces
    ):
        offset = pieces[-1].offset + len(pieces[-1].data)
        return _Progress([piece.data for piece in pieces], offset, has_more=offset < size or bool(ending))
    replica = Job.objects.filter(run_id=run_id, replica_num=replica_num, submission_num=submission_num)
    is_over = bool(ending) and not replica.filter(finished_at=None).exists()
    return _Progress([], max(offset, size), has_ended=bool(ending), is_over=is_over)
