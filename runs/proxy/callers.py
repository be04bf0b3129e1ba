"""One request, from the client's side."""

import asyncio
from collections.abc import AsyncIterator
from typing import cast

from django.conf import settings
from pydantic_core import to_json
from uvicorn._types import ASGIReceiveCallable, ASGISendCallable, HTTPScope
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from runs.proxy.client_connections import ClientConnection
from runs.proxy.failures import Failure, Headers


class Caller:
    """Its task is cancelled when the client goes, or is too slow."""

    def __init__(self, scope: HTTPScope, receive: ASGIReceiveCallable, send: ASGISendCallable) -> None:
        self.scope, self._receive, self._send = scope, receive, send
        self.method = scope["method"]
        self.headers = dict(scope["headers"])  # Of several with one name, the last.
        self.address = scope["client"][0] if scope["client"] else ""
        # The HTTP parser has checked both headers.
        is_chunked = b"transfer-encoding" in self.headers
        self.body_size = None if is_chunked else int(self.headers.get(b"content-length", 0))
        self._is_unframed = False
        self._cycle: RequestResponseCycle = send.__self__  # type: ignore[attr-defined]
        self._connection = cast(ClientConnection | None, self._cycle.transport.get_protocol())

    def watch(self) -> bool:
        """Say whether the client is still there."""
        task = asyncio.current_task()
        if task is None or self._connection is None or self._cycle.transport.is_closing():
            return False
        self._connection.on_lost = task.cancel
        return True

    @property
    def wants_upgrade(self) -> bool:
        return b"upgrade" in self.headers and b"upgrade" in self.headers.get(b"connection", b"").lower()

    def hang_up(self) -> None:
        """The only way to tell a client that an answer is cut short."""
        self._cycle.disconnected = True
        self._cycle.transport.abort()

    async def pieces(self) -> AsyncIterator[bytes]:
        has_more = True
        while has_more:
            patience = self._start_patience()
            try:
                message = await self._receive()
            finally:
                patience.cancel()
            if message["type"] != "http.request":
                raise asyncio.CancelledError
            has_more = message["more_body"]
            if message["body"]:
                yield message["body"]

    async def read(self, limit: int) -> bytes:
        body = bytearray()
        if (self.body_size or 0) <= limit:
            async for piece in self.pieces():
                body += piece
                if len(body) > limit:
                    break
            else:
                return bytes(body)
        raise Failure(413, f"The request's body is over the limit of {limit // 2**20} MiB.")

    async def begin(self, status: int, headers: Headers) -> None:
        if self._cycle.flow.write_paused:
            await self._drain()
        if self.scope["http_version"] == "1.0" and all(name != b"content-length" for name, _ in headers):
            # uvicorn would send chunks, which such a client cannot read. The close ends the body.
            self._cycle.chunked_encoding, self._is_unframed = False, True
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, data: bytes, *, is_last: bool = False) -> None:
        if self._cycle.flow.write_paused:
            await self._drain()
        if self._is_unframed:
            self._cycle.expected_content_length = len(data)
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})

    async def reply(self, status: int, content: object, headers: Headers | None = None) -> None:
        body = to_json(content)
        own = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await self.begin(status, own + (headers or []))
        await self.write(body, is_last=True)

    def open_tunnel(self) -> asyncio.StreamReader:
        """From here on the connection is no longer HTTP's."""
        assert self._connection is not None
        self._cycle.disconnected = True
        return self._connection.open_tunnel()

    async def write_to_tunnel(self, data: bytes) -> None:
        if not self._cycle.transport.is_closing():
            self._cycle.transport.write(data)
        if self._cycle.flow.write_paused:
            await self._drain()

    def close_tunnel(self) -> None:
        self._cycle.transport.close()

    async def _drain(self) -> None:
        patience = self._start_patience()
        try:
            await self._cycle.flow.drain()
        finally:
            patience.cancel()

    def _start_patience(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(settings.CLIENT_TIMEOUT.total_seconds(), self.hang_up)
