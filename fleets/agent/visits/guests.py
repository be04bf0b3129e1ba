"""What a visit needs of a runtime. Each visit has a process of its own, so any call may block."""

from __future__ import annotations

import socket
from contextlib import suppress
from typing import Iterator, Literal, Protocol, Tuple

from .protocol import PIECE_BYTES, Size

LINGER_SECONDS = 10  # For a port to take the last bytes of a visitor that has gone.

Piece = Tuple[Literal["stdout", "stderr"], bytes]


class CannotVisit(Exception):
    """The message is for the user."""


class NothingListens(CannotVisit):
    def __init__(self, port: int) -> None:
        super().__init__(f"Nothing listens on port {port} of the job.")


class Stream(Protocol):
    """One thread writes, another reads, and a third hangs up. Writes may raise `OSError`."""

    def write(self, data: bytes) -> None: ...

    def close_input(self) -> None: ...

    def output(self) -> Iterator[Piece]:
        """All of it, as it comes."""

    def hang_up(self) -> None:
        """The visit is cut short. A program gets SIGHUP, with its process group."""


class Guest(Stream, Protocol):
    """A program that runs beside the job."""

    def resize(self, size: Size) -> None: ...

    def send_signal(self, name: str) -> None:
        """`name` is a known one, without `SIG`."""

    def exit_status(self) -> int:
        """Call once the output has ended."""


class Venue(Protocol):
    """A running job. Both calls may raise `CannotVisit`."""

    def enter(self, argv: list[str], terminal: Size | None) -> Guest: ...

    def connect(self, port: int) -> Stream: ...


class LoopbackStream:
    """A connection to a port of the host itself."""

    def __init__(self, port: int) -> None:
        for address in ("127.0.0.1", "::1"):
            with suppress(OSError):
                self._socket = socket.create_connection((address, port))
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                return
        raise NothingListens(port)

    def write(self, data: bytes) -> None:
        self._socket.sendall(data)

    def close_input(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    def output(self) -> Iterator[Piece]:
        while data := self._socket.recv(PIECE_BYTES):
            yield "stdout", data

    def hang_up(self) -> None:
        self._socket.close()
