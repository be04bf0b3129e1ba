"""One visit, in a process of its own: a program run beside the job, or a connection to one of its ports."""

from __future__ import annotations

import os
import signal
import socket
import threading
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from select import POLLIN
from typing import Callable

from ..polling import NEVER, wait
from .framed import FramedSocket
from .guests import LINGER_SECONDS, CannotVisit, Guest, Stream, Venue
from .protocol import PIECE_BYTES, Request, Size

_PULSE_SECONDS = 2
_MAX_PORT = _MAX_CELLS = 0xFFFF


def serve_visit(connection: socket.socket, venue: Venue, closing_fd: int) -> None:
    """Return once it is over, or `closing_fd` is readable. The process must then exit, with its threads."""
    signal.set_wakeup_fd(-1)  # The supervisor's.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    visitor = FramedSocket(connection)
    if closing_fd in wait(dict.fromkeys([connection.fileno(), closing_fd], POLLIN), NEVER):
        return
    request, _ = next(visitor.frames)  # Nothing follows it before the answer.
    try:
        visit = _begin(request, visitor, venue)
    except CannotVisit as error:
        visitor.send({"type": "refused", "message": str(error)})
    else:
        visit.see_through(closing_fd)


def _begin(request: Request, visitor: FramedSocket, venue: Venue) -> _Visit:
    if request["type"] == "connect":
        if not 0 < request["port"] <= _MAX_PORT:  # The resolver would wrap it around.
            raise CannotVisit(f"There is no port {request['port']}.")
        return _Forward(visitor, venue.connect(request["port"]))
    if not request["argv"]:
        raise CannotVisit("There is no command to run.")
    signal.signal(signal.SIGTERM, lambda *_: None)  # A stop reaches the whole tree. This hangs up first.
    terminal = request["terminal"]
    return _Session(visitor, venue.enter(request["argv"], _fit(terminal) if terminal else None))


def _fit(size: Size) -> Size:
    """SSH has 32 bits for each, and a terminal 16."""
    return {"rows": min(size["rows"], _MAX_CELLS), "columns": min(size["columns"], _MAX_CELLS)}


class _Visit(ABC):
    def __init__(self, visitor: FramedSocket, stream: Stream) -> None:
        self._visitor = visitor
        self._stream = stream
        self._is_complete = False
        self._over_fd, self._end_fd = os.pipe()

    def see_through(self, closing_fd: int) -> None:
        try:
            self._visitor.send({"type": "opened"})
            for task in self._tasks():
                threading.Thread(target=self._run, args=[task], daemon=True).start()
            wait_for = dict.fromkeys([self._over_fd, closing_fd], POLLIN)
            while not wait(wait_for, NEVER):
                pass
        finally:
            if not self._is_complete:
                self._stream.hang_up()

    @abstractmethod
    def _tasks(self) -> list[Callable[[], None]]:
        """The visit is over as soon as one of them is."""

    def _await_departure(self) -> None:
        """Return once both directions are closed, however much is still to be read."""
        while not wait({self._visitor.socket.fileno(): 0}, NEVER):
            pass

    def _run(self, task: Callable[[], None]) -> None:
        try:
            task()
        finally:
            os.write(self._end_fd, b"!")


class _Session(_Visit):
    _stream: Guest

    def _tasks(self) -> list[Callable[[], None]]:
        return [self._take_input, self._pass_output, self._pulse, self._await_departure]

    def _take_input(self) -> None:
        for message, payload in self._visitor.frames:
            with suppress(OSError):  # The program need not read all of its input.
                if message["type"] == "stdin" and payload:
                    self._stream.write(payload)
                elif message["type"] == "stdin":
                    self._stream.close_input()
                elif message["type"] == "resize":
                    self._stream.resize(_fit(message["terminal"]))
                elif message["type"] == "signal" and f"SIG{message['name']}" in signal.Signals.__members__:
                    self._stream.send_signal(message["name"])

    def _pass_output(self) -> None:
        for kind, data in self._stream.output():
            self._visitor.send({"type": kind}, data)
        status = self._stream.exit_status()
        self._is_complete = True
        self._visitor.send({"type": "exited", "status": status})
        self._visitor.socket.shutdown(socket.SHUT_WR)
        self._await_departure()  # A visitor whose write fails may drop what it has not read yet.

    def _pulse(self) -> None:
        with suppress(OSError):
            while True:
                time.sleep(_PULSE_SECONDS)
                self._visitor.send({"type": "pulse"})
        if self._is_complete:
            self._await_departure()


class _Forward(_Visit):
    """Each direction ends by itself, as in TCP."""

    def _tasks(self) -> list[Callable[[], None]]:
        return [self._take_input, self._pass_output, self._linger]

    def _take_input(self) -> None:
        with suppress(OSError):
            while data := self._visitor.socket.recv(PIECE_BYTES):
                self._stream.write(data)
            self._stream.close_input()
        while self._visitor.socket.recv(PIECE_BYTES):  # What the port has said may still be on its way.
            pass
        self._await_departure()

    def _linger(self) -> None:
        """A port that takes no input must not keep the visit for ever."""
        self._await_departure()
        time.sleep(LINGER_SECONDS)

    def _pass_output(self) -> None:
        for _, data in self._stream.output():
            self._visitor.socket.sendall(data)
        self._visitor.socket.shutdown(socket.SHUT_WR)
        threading.Event().wait()  # The other direction has the last word.
