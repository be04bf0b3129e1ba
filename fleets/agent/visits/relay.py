"""What the sshd between nodes runs for each session: passes it on to the job's door."""

from __future__ import annotations

import os
import signal
import socket
import sys
import termios
import threading
import tty
from contextlib import suppress

from ..polling import NEVER, wait
from .framed import FramedSocket
from .protocol import NO_SESSION, PIECE_BYTES, Size


def main(door_address: str, *shell: str) -> int:
    """`shell` takes the terminal's type and then the command, if there is one."""
    command = os.environb.get(b"SSH_ORIGINAL_COMMAND")
    size = _take_terminal() if os.isatty(0) else None
    argv = [*shell, os.environ.get("TERM", "") if size else ""]
    argv += [] if command is None else [command.decode(errors="surrogateescape")]
    door = FramedSocket(socket.socket(socket.AF_UNIX))
    with suppress(OSError):
        door.socket.connect(door_address)
        door.send({"type": "enter", "argv": argv, "terminal": size})
        for message, payload in door.frames:
            if message["type"] == "opened":
                _start_input(door, has_terminal=size is not None)
            elif message["type"] in ("stdout", "stderr"):
                stream = getattr(sys, message["type"]).buffer
                stream.write(payload)
                stream.flush()
            elif message["type"] == "refused":
                print(message["message"], end="\r\n" if size else "\n", file=sys.stderr)
            elif message["type"] == "exited":
                return int(message["status"])
    return NO_SESSION


def _take_terminal() -> Size:
    tty.setraw(0, termios.TCSANOW)  # The job's own terminal does the editing.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])  # Kept for `_pass_sizes`.
    return _size()


def _start_input(door: FramedSocket, *, has_terminal: bool) -> None:
    if has_terminal:
        threading.Thread(target=_pass_sizes, args=[door], daemon=True).start()
    threading.Thread(target=_pass_input, args=[door], daemon=True).start()
    threading.Thread(target=_end_with_session, daemon=True).start()


def _pass_sizes(door: FramedSocket) -> None:
    """Not a signal handler, which would stop the output for as long as the door takes no input."""
    with suppress(OSError):
        while signal.sigwait([signal.SIGWINCH]):
            door.send({"type": "resize", "terminal": _size()})


def _pass_input(door: FramedSocket) -> None:
    with suppress(OSError):
        while data := os.read(0, PIECE_BYTES):
            door.send({"type": "stdin"}, data)
        door.send({"type": "stdin"})


def _end_with_session() -> None:
    """Without a terminal, sshd tells of a client that has gone only by closing the pipes."""
    while not wait({1: 0}, NEVER):
        pass
    os._exit(NO_SESSION)


def _size() -> Size:
    columns, rows = os.get_terminal_size(0)
    return {"rows": rows, "columns": columns}
