"""A program beside a job of the process runtime."""

from __future__ import annotations

import fcntl
import os
import signal
import subprocess
import termios
from contextlib import suppress
from functools import partial
from select import POLLIN
from typing import Any, Iterator, Literal, Mapping

from ..image import Account
from ..polling import deadline_in, wait
from ..terminal import open_interactive, resize
from .guests import CannotVisit, Piece
from .protocol import PIECE_BYTES, Size

_LOOK_SECONDS = 0.1  # For the end of a shell whose background jobs keep its terminal open.
_LATE_BYTES = 256 * 1024  # More than a terminal holds, so the rest is from those jobs.


class ProcessGuest:
    """Takes the working folder and the CPUs from the calling process."""

    def __init__(
        self,
        argv: list[str],
        environment: Mapping[bytes, bytes],
        account: Account | None,
        terminal: Size | None,
    ) -> None:
        self._has_terminal = terminal is not None
        self._outputs: dict[int, Literal["stdout", "stderr"]]
        if terminal is not None:
            self._input, inner = open_interactive(terminal["rows"], terminal["columns"])
            self._outputs = {self._input: "stdout"}
            theirs = {"stdin": inner, "stdout": inner, "stderr": inner}
        else:
            (stdin, self._input), (output, stdout), (errors, stderr) = os.pipe(), os.pipe(), os.pipe()
            self._outputs = {output: "stdout", errors: "stderr"}
            theirs = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
        options: dict[str, Any] = {**theirs, "preexec_fn": partial(_settle_in, account, terminal)}
        try:
            self._process = subprocess.Popen(
                [argument.encode(errors="surrogateescape") for argument in argv],
                env=environment,
                start_new_session=True,
                **options,
            )
        except (OSError, ValueError) as error:
            raise CannotVisit(f"Cannot run {argv[0]}: {getattr(error, 'strerror', error)}.") from None
        finally:
            for fd in set(theirs.values()):
                os.close(fd)

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self._input, rest) :]

    def close_input(self) -> None:
        if not self._has_terminal:
            fd, self._input = self._input, -1
            os.close(fd)

    def output(self) -> Iterator[Piece]:
        late_bytes = 0
        while self._outputs and late_bytes < _LATE_BYTES:
            is_over = self._has_terminal and self._process.poll() is not None
            ready = wait(dict.fromkeys(self._outputs, POLLIN), 0 if is_over else self._next_look())
            if is_over and not ready:
                return
            for fd in ready:
                if data := _read(fd):
                    late_bytes += len(data) if is_over else 0
                    yield self._outputs[fd], data
                else:
                    del self._outputs[fd]

    def hang_up(self) -> None:
        self.send_signal("HUP")
        self.send_signal("CONT")

    def resize(self, size: Size) -> None:
        if self._has_terminal:
            resize(self._input, size["rows"], size["columns"])

    def send_signal(self, name: str) -> None:
        # A group's number is not reused while it has members or its leader is unreaped.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.Signals[f"SIG{name}"])

    def exit_status(self) -> int:
        status = self._process.wait()
        return 128 - status if status < 0 else status

    def _next_look(self) -> float:
        return deadline_in(_LOOK_SECONDS if self._has_terminal else None)


def _settle_in(account: Account | None, terminal: Size | None) -> None:
    if terminal:
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    if account:
        account.assume()


def _read(fd: int) -> bytes:
    try:
        return os.read(fd, PIECE_BYTES)
    except OSError:  # A terminal's end of file.
        return b""
