"""Asking a question that may take long, in a child process. The agent forks, so it can have no threads."""

from __future__ import annotations

import ctypes
import gc
import os
import pickle
import signal
from contextlib import suppress
from pathlib import Path
from typing import Callable, Container, Generic, TypeVar

_Answer = TypeVar("_Answer")

_ANSWER_FD = 3
_LIFE_SECONDS = 120  # Beyond the time limits of all that a question may call.
_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None)


class Probe(Generic[_Answer]):
    """One question at a time, so that a host that hangs gathers no processes."""

    def __init__(self) -> None:
        self.fd: int | None = None  # Readable when `collect` has something to do.
        self._pid = 0
        self._received = bytearray()

    def ask(self, question: Callable[[], _Answer]) -> None:
        """Do nothing if the last question is still open, or if the host has no process to spare."""
        if self.fd is not None:
            return
        with suppress(OSError):
            read_fd, write_fd = os.pipe()
            try:
                self._pid = os.fork()
                if self._pid == 0:
                    _answer(question, write_fd)
                self.fd = read_fd
            finally:
                os.close(write_fd)
                if self.fd is None:
                    os.close(read_fd)

    def collect(self, ready: Container[int]) -> _Answer | None:
        """Return the answer once it is whole. A question that failed has none."""
        if self.fd is None or self.fd not in ready:
            return None
        if data := os.read(self.fd, 64 * 1024):
            self._received += data
            return None
        os.close(self.fd)
        received, self._received, self.fd = self._received, bytearray(), None
        if os.waitpid(self._pid, 0)[1] != 0:  # Only its exit closes the pipe, so this is no wait.
            return None
        answer: _Answer = pickle.loads(received)
        return answer


def die_with_parent() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, *map(ctypes.c_ulong, (signal.SIGKILL, 0, 0, 0)))


def _answer(question: Callable[[], object], fd: int) -> None:
    status = 1
    try:
        die_with_parent()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_LIFE_SECONDS)
        _keep_only(fd)
        with open(_ANSWER_FD, "wb", closefd=False) as pipe:
            pickle.dump(question(), pipe)
        status = 0
    finally:
        os._exit(status)  # Whatever happened, this copy must not go on as a second agent.


def _keep_only(fd: int) -> None:
    """Let go of the link and the supervisors, which would otherwise not see the agent hang up."""
    gc.freeze()  # Collecting the agent's objects would close descriptors that are reused by then.
    os.dup2(fd, _ANSWER_FD, inheritable=False)
    null = os.open(os.devnull, os.O_RDWR)
    for standard in range(_ANSWER_FD):
        os.dup2(null, standard)
    os.closerange(_ANSWER_FD + 1, max(int(path.name) for path in Path("/proc/self/fd").iterdir()) + 1)
