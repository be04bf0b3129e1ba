"""Frames on standard input and output. A link that does not read never blocks the agent."""

from __future__ import annotations

import os
from contextlib import suppress
from select import POLLERR, POLLHUP, POLLIN, POLLOUT
from typing import Mapping

from .protocol import MAX_CHUNK_BYTES, MAX_SYNC_BYTES, FrameDecoder, FromAgent, ToAgent, encode_frame

_STDIN, _STDOUT = 0, 1


class Disconnected(Exception):
    """The link is gone."""


class Connection:
    def __init__(self) -> None:
        self._decoder = FrameDecoder(MAX_SYNC_BYTES)
        self._outbox = bytearray()
        os.set_blocking(_STDOUT, False)

    @property
    def is_congested(self) -> bool:
        return len(self._outbox) >= MAX_CHUNK_BYTES

    def interests(self) -> dict[int, int]:
        # A broken pipe is reported even to one who asks for no events.
        return {_STDIN: POLLIN, _STDOUT: POLLOUT if self._outbox else 0}

    def receive(self, ready: Mapping[int, int]) -> list[tuple[ToAgent, bytes]]:
        if _STDIN in ready:
            return self._decoder.feed(_read())
        if ready.get(_STDOUT, 0) & (POLLERR | POLLHUP):
            raise Disconnected
        return []

    def send(self, message: FromAgent, payload: bytes = b"") -> None:
        """Queue a frame for the next `flush`."""
        self._outbox += encode_frame(message, payload)

    def flush(self) -> None:
        """Write as much as the link takes now."""
        try:
            with suppress(BlockingIOError):
                while self._outbox:
                    del self._outbox[: os.write(_STDOUT, self._outbox)]
        except OSError:
            raise Disconnected from None

    def send_last(self, message: FromAgent) -> None:
        self.send(message)
        os.set_blocking(_STDOUT, True)
        self.flush()


def _read() -> bytes:
    try:
        data = os.read(_STDIN, 64 * 1024)
    except OSError:
        raise Disconnected from None
    if not data:
        raise Disconnected
    return data
