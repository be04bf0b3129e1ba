"""A WebSocket that only sends, on a forwarded port."""

import asyncio
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from http import HTTPStatus

from websockets.http11 import Request
from websockets.protocol import State
from websockets.server import ServerProtocol

from dstackd.core.streams import BROKEN, Reader, Writer

# A page in the user's browser can reach the forwarded port too.
_ORIGINS = [None, re.compile(r"http://(localhost|127\.0\.0\.1)(:\d+)?")]


class WebSocket:
    def __init__(self, reader: Reader, writer: Writer) -> None:
        self._reader, self._writer = reader, writer
        self._protocol = ServerProtocol(origins=_ORIGINS, max_size=4096)

    async def read_request(self) -> Request | None:
        while await self._receive() and self._protocol.handshake_exc is None:
            for event in self._protocol.events_received():
                assert isinstance(event, Request)
                return event
        return None

    def reject(self, why: str) -> None:
        self._protocol.send_response(self._protocol.reject(HTTPStatus.BAD_REQUEST, f"{why}\n"))
        self._flush()

    def accept(self, request: Request) -> bool:
        self._protocol.send_response(self._protocol.accept(request))
        self._flush()
        return self._protocol.state is State.OPEN

    async def send_all(self, messages: AsyncGenerator[bytes, None]) -> bool:
        """Return once it is closed, and say whether that was after the last message."""
        sending = asyncio.create_task(self._send(messages))
        try:
            while await self._receive() and self._protocol.close_rcvd is None:
                self._protocol.events_received()  # Pings are answered by now.
        finally:
            sending.cancel()
        return self._protocol.close_rcvd_then_sent is False

    async def _send(self, messages: AsyncGenerator[bytes, None]) -> None:
        with suppress(*BROKEN):
            try:
                async with aclosing(messages):
                    async for message in messages:
                        if self._protocol.state is not State.OPEN:
                            return
                        self._protocol.send_binary(message)
                        self._flush()
                        await self._writer.drain()
            finally:  # After a crash too, or the client would wait for ever.
                if self._protocol.state is State.OPEN:
                    self._protocol.send_close(1000)
                    self._flush()

    async def _receive(self) -> bool:
        if data := await self._reader.read(4096):
            self._protocol.receive_data(data)
            self._flush()
        return bool(data)

    def _flush(self) -> None:
        for data in self._protocol.data_to_send():
            if data:
                self._writer.write(data)
            else:
                self._writer.write_eof()
