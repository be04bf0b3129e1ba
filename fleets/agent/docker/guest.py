"""A program beside a job of the Docker runtime.

Docker has no way to signal an exec, and lets it run when its client goes. So a shell says its pid before it
becomes the program, and another exec does the signalling. Every exec leads a session, and so a group.
"""

from __future__ import annotations

import signal
import time
from contextlib import suppress
from typing import Iterator

from ..visits.guests import CannotVisit, Piece
from ..visits.protocol import Size
from .engine import Engine, EngineError, EngineRefused
from .execs import SAY, Exec, ScriptEnded, run_as_root
from .intake import Intake

_INTRODUCE = f'command -v "$1" >/dev/null || {{ {SAY} missing; exit; }}; {SAY} $$'
# A terminal can be sized only once it exists. The last word marks the end of the echo.
_AWAIT_SIZE = f"stty iutf8 2>/dev/null; read -r _dstackd; {SAY} sized"
_HANG_UP_PAUSES = (0, 0.05, 0.2, 1, 5)


class Group:
    """The processes of one exec."""

    def __init__(self, engine: Engine, path: str, pid: str) -> None:
        if not pid.isdigit() or int(pid) <= 1:  # To `kill`, the group 1 is everybody.
            raise ScriptEnded("its shell does not tell its pid")
        self._engine = engine
        self._path = path
        self._pid = int(pid)

    def send(self, *names: str) -> None:
        kills = "".join(f"kill -{name} -{self._pid}; " for name in names)
        run_as_root(self._engine, self._path, f"{kills}true")

    def hang_up(self) -> None:
        """A stop of the job comes at the same moment, and its SIGTERM may hit the messenger."""
        for seconds in _HANG_UP_PAUSES:
            time.sleep(seconds)
            with suppress(EngineError):
                with suppress(EngineRefused):  # The container has ended.
                    self.send("HUP", "CONT")
                return


class ContainerGuest:
    """May raise `EngineError` or `CannotVisit` when it is made."""

    def __init__(self, engine: Engine, path: str, argv: list[str], terminal: Size | None) -> None:
        if any(character == "\0" or "\ud800" <= character <= "\udfff" for character in "".join(argv)):
            raise CannotVisit("A command for a container must be valid UTF-8, without NUL.")
        steps = [_INTRODUCE, *([_AWAIT_SIZE] if terminal else []), 'exec "$@"']
        self._exec = Exec(engine, path, "\n".join(steps), argv, has_terminal=terminal is not None)
        word = self._exec.hear()
        if word == "missing":
            raise CannotVisit(f"Cannot run {argv[0]}: No such file or directory.")
        self._group = Group(engine, path, word)
        try:
            if terminal:
                self._exec.resize(terminal)
                with suppress(OSError):  # Then nothing more is heard either.
                    self._exec.write(b"\n")
                self._exec.hear()
            self._intake = Intake(self._exec)
        except EngineError:
            self._group.hang_up()
            raise

    def write(self, data: bytes) -> None:
        self._exec.write(data)

    def close_input(self) -> None:
        self._exec.close_input()

    def output(self) -> Iterator[Piece]:
        return iter(self._intake)

    def hang_up(self) -> None:
        self._intake.discard(seconds=0)  # A program may print as it goes.
        self._group.hang_up()

    def resize(self, size: Size) -> None:
        with suppress(EngineError):  # It has just ended.
            self._exec.resize(size)

    def send_signal(self, name: str) -> None:
        with suppress(EngineError):
            self._group.send(signal.Signals[f"SIG{name}"].name[3:])  # Not every shell knows the aliases.

    def exit_status(self) -> int:
        return self._exec.exit_status()
