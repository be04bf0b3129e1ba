"""The pseudo-terminal that a job writes to, so that its programs do not buffer."""

from __future__ import annotations

import errno
import fcntl
import os
import struct
import termios

ROWS, COLUMNS = 40, 120
_OUTPUT_FLAGS = 1  # Their position among a terminal's attributes.


class Terminal:
    def __init__(self) -> None:
        # The job's end stays open here too: a job that closes its output would cause an endless hang-up.
        self._fd, self.job_fd = os.openpty()
        os.set_blocking(self._fd, False)
        attributes = termios.tcgetattr(self.job_fd)
        attributes[_OUTPUT_FLAGS] &= ~termios.OPOST
        termios.tcsetattr(self.job_fd, termios.TCSANOW, attributes)
        fcntl.ioctl(self.job_fd, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))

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
