"""Keeps a job's output on disk, within its quota."""

from __future__ import annotations

import os
import time
from pathlib import Path


class Quota:
    """So many bytes for each hour of running. Once exceeded, it admits no more."""

    def __init__(self, bytes_per_hour: int | None, *, now: float) -> None:
        self.bytes_per_hour = bytes_per_hour
        self.is_exceeded = False
        self._started_at = now
        self._hour = 0
        self._used = 0

    def admit(self, data: bytes, *, now: float) -> bytes:
        if self.bytes_per_hour is None:
            return data
        hour = int((now - self._started_at) // 3600)
        if hour != self._hour and not self.is_exceeded:
            self._hour, self._used = hour, 0
        admitted = data[: self.bytes_per_hour - self._used]
        self._used += len(admitted)
        self.is_exceeded |= len(admitted) < len(data)
        return admitted


class Recorder:
    def __init__(self, path: Path, bytes_per_hour: int | None) -> None:
        self.quota = Quota(bytes_per_hour, now=time.monotonic())
        self.size = 0
        self.backlog = b""  # What the disk has refused so far.
        self.refusal = ""  # Why.
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def record(self, data: bytes) -> None:
        self.backlog += self.quota.admit(data, now=time.monotonic())
        self.flush()

    def flush(self) -> None:
        try:
            while self.backlog:
                written = os.write(self._fd, self.backlog)
                self.backlog = self.backlog[written:]
                self.size += written
        except OSError as error:
            self.refusal = str(error.strerror)
