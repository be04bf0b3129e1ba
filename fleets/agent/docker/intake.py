"""Reading an exec's output ahead of a slow visitor.

Two seconds after a program's end, Docker drops whatever it has not yet taken from the program's pipes. So
a visitor may hold a program back only while that lives.
"""

from __future__ import annotations

import threading
from collections import deque
from typing import Iterator

from ..polling import NEVER
from ..procfs import read_process
from ..visits.guests import Piece
from ..visits.protocol import PIECE_BYTES
from .execs import Exec

_LAST_BYTES = 8 * 1024 * 1024  # Several times what the engine and the pipes hold.
_LOOK_SECONDS = 0.2


class Intake:
    def __init__(self, source: Exec) -> None:
        self._source = source
        self._pid = source.host_pid()
        self._pieces: deque[Piece] = deque()
        self._size = 0
        self._room = PIECE_BYTES
        self._has_ended = False
        self._is_wanted = True
        self._change = threading.Condition()
        threading.Thread(target=self._fill, daemon=True).start()

    def __iter__(self) -> Iterator[Piece]:
        while True:
            with self._change:
                self._change.wait_for(lambda: self._pieces or self._has_ended)
                if not self._pieces:
                    return
                kind, parts = self._pieces[0][0], []
                while self._pieces and self._pieces[0][0] == kind:
                    parts.append(self._pieces.popleft()[1])
                data = b"".join(parts)
                self._size -= len(data)
                self._change.notify_all()
            for start in range(0, len(data), PIECE_BYTES):
                yield kind, data[start : start + PIECE_BYTES]

    def discard(self, *, seconds: float) -> bool:
        """Drop the rest as it comes. Say whether it has ended in this time."""
        with self._change:
            self._is_wanted = False
            self._change.notify_all()
            return self._change.wait_for(lambda: self._has_ended, seconds)

    def _fill(self) -> None:
        try:
            while piece := self._source.read(NEVER):
                self._keep(piece)
        finally:
            with self._change:
                self._has_ended = True
                self._change.notify_all()

    def _keep(self, piece: Piece) -> None:
        with self._change:
            while self._is_wanted and self._size >= self._room:
                if not self._change.wait(_LOOK_SECONDS) and not self._is_running():
                    self._room = PIECE_BYTES + _LAST_BYTES
            if self._is_wanted:
                self._pieces.append(piece)
                self._size += len(piece[1])
                self._change.notify_all()

    def _is_running(self) -> bool:
        """Not asked of the engine, which may not answer about an exec in those two seconds."""
        process = read_process(self._pid)
        return process is not None and not process.is_dead
