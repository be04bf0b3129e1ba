"""The socket between a supervisor and the agents that watch it.

An agent sends one byte to start, stop or kill, or to say that an upload has arrived. The supervisor sends
each agent a byte when the folder has news, and hangs up at its end. The facts are always on disk, so a
byte that does not fit is not missed.
Supervisors outlive upgrades of the agent: the bytes must keep their meaning.
"""

from __future__ import annotations

import os
import socket
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Container, Iterator

GO = b"g"
STOP = b"s"
KILL = b"k"
WAKE = b"w"
_NEWS = b"!"


class Switchboard:
    """The supervisor's end."""

    def __init__(self, folder: Path, *, is_held: bool = False) -> None:
        self.is_held = is_held  # Until an agent says that the job may start.
        self._lines: list[Line] = []
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.setblocking(False)
        with _address(folder) as address:
            Path(address).unlink(missing_ok=True)
            self._listener.bind(address)
        self._listener.listen()

    def fds(self) -> list[int]:
        return [self._listener.fileno(), *(line.fileno() for line in self._lines)]

    def receive(self, ready: Container[int]) -> bytes:
        """Take in new agents, forget those that left, and return the commands to stop or kill."""
        commands = b"".join(line.receive() for line in self._lines if line.fileno() in ready)
        self._lines = [line for line in self._lines if line.is_open]
        if self._listener.fileno() in ready:
            line = Line(self._listener.accept()[0])
            line.send(_NEWS)  # For whatever happened since it connected.
            self._lines.append(line)
        self.is_held &= GO not in commands
        return commands.translate(None, GO + WAKE)

    def announce(self) -> None:
        for line in self._lines:
            line.send(_NEWS)

    def close(self) -> None:
        self._listener.close()
        for line in self._lines:
            line.close()


class Line:
    """Either end of one connection. It never blocks."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket = connection

    @property
    def is_open(self) -> bool:
        return self.fileno() >= 0

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, byte: bytes) -> None:
        with suppress(BlockingIOError, ConnectionError):
            self._socket.send(byte)

    def receive(self) -> bytes:
        """Return all that has come, and close if the other end has hung up."""
        received = b""
        try:
            while data := self._socket.recv(4096):
                received += data
        except BlockingIOError:
            return received
        except ConnectionError:
            pass
        self.close()
        return received

    def close(self) -> None:
        self._socket.close()


def dial(folder: Path) -> Line | None:
    """Connect to the folder's supervisor, if it is alive."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        with _address(folder) as address:
            connection.connect(address)
    except (FileNotFoundError, ConnectionRefusedError):
        connection.close()
        return None
    return Line(connection)


@contextmanager
def _address(folder: Path) -> Iterator[str]:
    """Name the socket within the 108 bytes allowed, however long the folder's path is."""
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{fd}/socket"
    finally:
        os.close(fd)
