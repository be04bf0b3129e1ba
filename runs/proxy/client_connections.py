"""What a proxy needs of its clients' connections, and ASGI does not offer."""

import asyncio
import logging
import resource
import socket
from collections.abc import Callable
from functools import cached_property

from django.conf import settings
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_OPEN_FILES = 65536  # A stream takes two, and the usual limit is 1,024.
_KEEPALIVES = 3


class ClientConnection(HttpToolsProtocol):
    """Tells of its end at once, and can turn into a plain stream of bytes."""

    on_lost: Callable[[], object] | None = None
    _tunnel: asyncio.StreamReader | None = None

    @cached_property
    def stopping(self) -> asyncio.Event:
        """Set once the server stops, and waits for this connection's answer."""
        return asyncio.Event()

    def shutdown(self) -> None:
        super().shutdown()
        self.stopping.set()

    def open_tunnel(self) -> asyncio.StreamReader:
        self._tunnel = asyncio.StreamReader()
        self._tunnel.set_transport(self.transport)
        self.on_lost = self._tunnel.feed_eof  # Its last bytes are still to be passed on.
        return self._tunnel

    def data_received(self, data: bytes) -> None:
        if self._tunnel is None:
            super().data_received(data)
        else:
            self._tunnel.feed_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self.on_lost is not None:
            self.on_lost()


def prepare_for_streams(listener: socket.socket) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
    # Connections inherit these. With them the kernel notices a client that vanished without a word.
    seconds = int(settings.CLIENT_TIMEOUT.total_seconds())
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, max(1, seconds // _KEEPALIVES))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, max(1, seconds // _KEEPALIVES))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, seconds * 1000)
    logging.getLogger("uvicorn.error").addFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    """uvicorn warns of each upgrade that it leaves to the application."""
    return not str(record.msg).startswith(("Unsupported upgrade", "No supported WebSocket"))
