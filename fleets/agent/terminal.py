"""Pseudo-terminals: the one that a job writes to, so that its programs do not buffer, and a visitor's."""

from __future__ import annotations

import errno
import fcntl
import os
import struct
import termios

ROWS, COLUMNS = 40, 120
_INPUT_FLAGS, _OUTPUT_FLAGS = 0, 1  # Their positions among a terminal's attributes.
_IUTF8 = 0o40000  # Backspace then erases a whole character.


def open_interactive(rows: int, columns: int) -> tuple[int, int]:
    """Return the outer end and the program's."""
    outer, inner = os.openpty()
    attributes = termios.tcgetattr(inner)
    attributes[_INPUT_FLAGS] |= _IUTF8
    termios.tcsetattr(inner, termios.TCSANOW, attributes)
    resize(inner, rows, columns)
    return outer, inner


def resize(fd: int, rows: int, columns: int) -> None:
    fcntl.ioctl(fd, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))


class Terminal:
    def __init__(self) -> None:
        # The job's end stays open here too: a job that closes its output would cause an endless hang-up.
        self._fd, self.job_fd = os.openpty()
        os.set_blocking(self._fd, False)
        attributes = termios.tcgetattr(self.job_fd)
        attributes[_OUTPUT_FLAGS] &= ~termios.OPOST
        termios.tcsetattr(self.job_fd, termios.TCSANOW, attributes)
        resize(self.job_fd, ROWS, COLUMNS)

    def fileno(self) -> int:
        return self._fd

    def read(self, size: int) -> bytes:
        """Return what is waiting, up to `size` bytes."""
        data = bytearray()
        try:
            while len(data) < size and (piece := os.read(self._fd, size - len(data))):
                data += piece
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EIO):  # EIO is a terminal's end of file.
                raise
        return bytes(data)

    def read_rest(self) -> bytes:
        """Return what the kernel still holds, once the job is gone."""
        os.close(self.job_fd)  # With no writer left, a read also waits for bytes in transit.
        return self.read(1024 * 1024)  # Many times a terminal's buffer.
