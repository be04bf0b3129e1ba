"""Keeps a link that was frozen from undoing what its successor did."""

from __future__ import annotations

import fcntl
import os
import struct
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator

from .folder import flush_directory

# Epoch and generation, overwritten in place: one sector cannot tear, and needs no room on a full disk.
_RECORD = struct.Struct(">qq")


class Outranked(Exception):
    """The host has obeyed a later epoch or generation."""


class Fence:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._durable_epoch: int | None = None
        with self._locked() as fd:
            os.pwrite(fd, _RECORD.pack(*_read(fd)), 0)  # Takes its room now, before a job can fill the disk.

    def epoch(self) -> int:
        with self._locked() as fd:
            return _read(fd)[0]

    @contextmanager
    def admit(self, epoch: int, generation: int) -> Iterator[None]:
        """Hold the host's lock on behalf of this epoch and generation, or raise `Outranked`."""
        with self._locked() as fd:
            if (epoch, generation) < _read(fd):
                raise Outranked
            os.pwrite(fd, _RECORD.pack(epoch, generation), 0)
            # Generations need not outlast a reboot: it ends the connections that could be behind.
            if epoch != self._durable_epoch:
                os.fsync(fd)
                flush_directory(self._path.parent)
                self._durable_epoch = epoch
            yield

    @contextmanager
    def _locked(self) -> Iterator[int]:
        fd = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.lockf(fd, fcntl.LOCK_EX)  # Unlike flock(), not shared with forked children.
            yield fd
        finally:
            os.close(fd)


def _read(fd: int) -> tuple[int, int]:
    epoch, generation = _RECORD.unpack(os.pread(fd, _RECORD.size, 0).ljust(_RECORD.size, b"\0"))
    return epoch, generation
