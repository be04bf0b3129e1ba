"""HTTP/1.1 to a replica, over any stream of bytes."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass

import httptools

from dstackd.core.streams import BROKEN, PIECE_BYTES, WHOLE_BACKLOG, Reader, Writer, abort
from runs.proxy.failures import Headers

MAX_HEAD_BYTES = 256 * 1024
_IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE"})


class Broken(Exception):
    """The answer will not come, or not to its end. The message completes "the replica ..."."""


@dataclass(slots=True)
class Request:
    method: str
    target: bytes
    headers: Headers  # Without those that frame the body.
    body: bytes | AsyncIterator[bytes] = b""
    size: int | None = 0  # None: it goes in chunks.
    is_upgrade: bool = False

    @property
    def is_repeatable(self) -> bool:
        return self.method in _IDEMPOTENT and isinstance(self.body, bytes)

    def head(self) -> bytes:
        lines = [b"%b %b HTTP/1.1" % (self.method.encode(), self.target), *map(b": ".join, self.headers)]
        if self.size is None:
            lines.append(b"transfer-encoding: chunked")
        elif self.size or self.method not in ("GET", "HEAD"):
            lines.append(b"content-length: %d" % self.size)
        return b"\r\n".join(lines) + b"\r\n\r\n"


class Answer:
    """The `on_` methods are the parser's."""

    def __init__(self, request: Request) -> None:
        self.status = 0  # Until the head is there.
        self.headers: Headers = []
        self.pieces: list[bytes] = []
        self.is_complete = self.keeps_alive = False
        self._request, self._head_bytes = request, 0
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)

    @property
    def has_more(self) -> bool:
        """Whether some of the body is unread, or still to come."""
        return bool(self.pieces) or not self.is_complete

    def feed(self, data: bytes) -> None:
        if self._parser is None:
            self.pieces.append(data)
            return
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._parser = None
            self.pieces.append(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self.keeps_alive = False
            if not self.is_complete:
                raise Broken("did not answer in HTTP") from None
        if self.is_complete:
            self._parser = None  # The two refer to each other.
        elif not self.status:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                raise Broken(f"sent over {MAX_HEAD_BYTES // 1024} KiB of headers")

    def feed_end(self) -> None:
        is_framed = any(name in (b"content-length", b"transfer-encoding") for name, _ in self.headers)
        self.is_complete |= self.status == 101 or (self.status > 0 and not is_framed)

    def on_message_begin(self) -> None:
        if self.status:
            raise ValueError("a second answer")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # Otherwise it is a trailer.
            self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        status = self._parser.get_status_code()
        if not 100 <= status < 600 or (status == 101 and not self._request.is_upgrade):
            raise ValueError("no such status")
        if status < 200 and status != 101:
            self.headers = []
            return
        self.status = status
        # Some servers send a body even so, which the next request must not get.
        self.is_complete = self._request.method == "HEAD"

    def on_body(self, body: bytes) -> None:
        if not self.is_complete:
            self.pieces.append(body)

    def on_message_complete(self) -> None:
        if self.status > 101 and not self.is_complete:
            assert self._parser is not None
            self.is_complete, self.keeps_alive = True, self._parser.should_keep_alive()


class Connection:
    """It is read even while idle, so that it is known to be closed before a request is risked on it."""

    answer: Answer

    def __init__(self, reader: Reader, writer: Writer) -> None:
        self._reader, self._writer = reader, writer
        self._loop = asyncio.get_running_loop()
        self.used_at = time.monotonic()
        self.problem: str | None = None  # Why it is closed.
        self._is_asked = False
        self._news: asyncio.Future[None] | None = None
        self._taken = asyncio.Event()
        self._upload: asyncio.Task[None] | None = None
        self._pump = asyncio.create_task(self._keep_reading())

    def ask(self, request: Request) -> None:
        self.answer, self._is_asked = Answer(request), True
        if isinstance(request.body, bytes):
            self._write(request.head() + request.body)
        else:
            self._write(request.head())
            # Beside the answer, which may begin before the body ends.
            self._upload = asyncio.create_task(self._send_body(request.body, is_chunked=request.size is None))

    async def has_head(self, *, within: float) -> bool:
        if not self.answer.status and self.problem is None:
            timer = self._loop.call_later(within, self._tell)
            try:
                await self._await_news()
            finally:
                timer.cancel()
        if not self.answer.status and self.problem is not None:
            raise Broken(self.problem)
        return self.answer.status > 0

    async def read(self) -> bytes:
        """What has come of the body. It is the last of it if the answer is complete on return."""
        answer = self.answer
        while not (answer.pieces or answer.is_complete):
            if self.problem is not None:
                raise Broken(self.problem)
            await self._await_news()
        data, answer.pieces = b"".join(answer.pieces), []
        self._taken.set()
        return data

    async def write(self, data: bytes) -> None:
        self._write(data)
        with suppress(*BROKEN):  # Reading will tell.
            await self._writer.drain()

    def finish(self) -> bool:
        """Say whether it can take another request. Otherwise it is closed."""
        is_sent = self._upload is None or (self._upload.done() and not self._upload.cancelled())
        if self._is_asked and self.answer.keeps_alive and is_sent and self.problem is None:
            self._is_asked, self._upload, self.used_at = False, None, time.monotonic()
            return True
        self.close()
        return False

    def close(self, problem: str = "closed the connection") -> None:
        if self.problem is None:
            self.problem = problem
            abort(self._writer)
            self._pump.cancel()
            self._tell()
        if self._upload is not None:
            self._upload.cancel()

    def _write(self, data: bytes) -> None:
        self.used_at = time.monotonic()
        if not self._writer.is_closing():
            with suppress(*BROKEN):
                self._writer.write(data)

    async def _send_body(self, pieces: AsyncIterator[bytes], *, is_chunked: bool) -> None:
        async for piece in pieces:
            await self.write(b"%x\r\n%b\r\n" % (len(piece), piece) if is_chunked else piece)
        if is_chunked:
            self._write(b"0\r\n\r\n")

    async def _keep_reading(self) -> None:
        try:
            while data := await self._reader.read(WHOLE_BACKLOG):
                for start in range(0, len(data), PIECE_BYTES):
                    if not self._is_asked or self.answer.is_complete:
                        return
                    self.answer.feed(data[start : start + PIECE_BYTES])
                    self._tell()
                    if self.answer.pieces and not self.answer.is_complete:
                        self._taken.clear()
                        await self._taken.wait()
            if self._is_asked:
                self.answer.feed_end()
        except Broken as error:
            self.close(str(error))
        except BROKEN:
            pass
        finally:
            self.close()

    async def _await_news(self) -> None:
        self._news = self._loop.create_future()
        await self._news

    def _tell(self) -> None:
        if self._news is not None and not self._news.done():
            self._news.set_result(None)
