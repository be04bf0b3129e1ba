"""The output of a container, as the job printed it."""

from __future__ import annotations

from contextlib import suppress

from ..polling import deadline_in
from .engine import Engine, EngineAway, Reply

_LAST_BYTES_SECONDS = 5


class Newlines:
    """Undoes a terminal's turning every LF into CR LF, on a stream that is cut anywhere."""

    def __init__(self) -> None:
        self._held = b""

    def restore(self, piece: bytes) -> bytes:
        """An empty piece is the end."""
        data = self._held + piece
        self._held = b"\r" if piece.endswith(b"\r") else b""
        return data[: len(data) - len(self._held)].replace(b"\r\n", b"\n")


class Console:
    def __init__(self, engine: Engine, path: str) -> None:
        self._engine = engine
        self._path = path
        self._newlines = Newlines()
        self._stream: Reply | None = None

    def attach(self) -> None:
        query = {"stream": "true", "stdout": "true", "stderr": "true"}
        self._stream = self._engine.open("POST", f"{self._path}/attach", query)

    def fds(self) -> list[int]:
        """Empty once the stream has been read to its end."""
        return [self._stream.fileno()] if self._stream else []

    def read(self) -> bytes:
        if self._stream is None:
            return b""
        piece = b""
        with suppress(EngineAway):
            piece = self._stream.read(deadline_in(_LAST_BYTES_SECONDS))
        if not piece:
            self._stream.close()
            self._stream = None
        return self._newlines.restore(piece)

    def read_rest(self) -> bytes:
        """Return what the engine still holds, a few megabytes at most once the container has ended."""
        pieces = []
        while self._stream:
            pieces.append(self.read())
        return b"".join(pieces)
