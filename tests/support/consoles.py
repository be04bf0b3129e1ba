"""A program on a terminal, as a person would use it."""

import fcntl
import os
import re
import select
import signal
import struct
import subprocess
import termios
import time
from contextlib import suppress


class Console:
    def __init__(self, command, *, rows=24, columns=80, **options):
        self._terminal, inner = os.openpty()
        self.resize(rows, columns)
        self.shown, self._seen = b"", 0
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), inner)
        self.process = subprocess.Popen(["setsid", "--ctty", *command], **streams, **options)
        os.close(inner)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.vanish()
        os.close(self._terminal)

    def type(self, text):
        os.write(self._terminal, text.encode())

    def resize(self, rows, columns):
        fcntl.ioctl(self._terminal, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def expect(self, pattern, *, timeout=60):
        """Return the first match after the last one."""
        deadline, regex = time.monotonic() + timeout, re.compile(pattern.encode())
        while not (match := regex.search(self.shown, self._seen)):
            assert self._read(deadline), f"{pattern!r} is not in {self.shown[self._seen :]!r}"
        self._seen = match.end()
        return match

    def wait(self, *, timeout=60):
        """Return the exit status."""
        deadline = time.monotonic() + timeout
        while self.process.poll() is None:
            assert time.monotonic() < deadline, self.shown
            self._read(time.monotonic() + 0.05)
        while self._read(0):
            pass
        assert b"Traceback" not in self.shown, self.shown
        return self.process.returncode

    def vanish(self):
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.kill()  # It may not have its group yet.
            self.process.wait()

    def _read(self, deadline):
        with suppress(OSError):  # A terminal's end of file.
            if select.select([self._terminal], [], [], max(0, deadline - time.monotonic()))[0]:
                self.shown += (data := os.read(self._terminal, 65536))
                return bool(data)
        return False
