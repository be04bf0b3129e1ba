"""Frames on a blocking socket."""

from __future__ import annotations

import socket
import threading
from typing import Any, Iterator

from ..protocol import FrameDecoder, encode_frame
from .protocol import PIECE_BYTES, VisitMessage


class FramedSocket:
    """Any thread may send."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.frames = self._receive()
        self._sending = threading.Lock()

    def send(self, message: VisitMessage, payload: bytes = b"") -> None:
        with self._sending:
            self.socket.sendall(encode_frame(message, payload))

    def _receive(self) -> Iterator[tuple[Any, bytes]]:
        decoder = FrameDecoder()
        while data := self.socket.recv(PIECE_BYTES):
            yield from decoder.feed(data)
