"""The state directory, which all agents of a host share."""

from __future__ import annotations

import os
import re
import stat
from contextlib import suppress
from pathlib import Path

from .fence import Outranked
from .folder import WorkloadFolder

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_RETIRED_MODE = 0


def is_uuid(text: str) -> bool:
    return _UUID.fullmatch(text) is not None


class StateDir:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.fence = path / "fence"
        self.trash = path / "trash"
        self._workloads = path / "workloads"
        # An agent of an earlier connection may outlive the directory. It keeps the fence's file open, and
        # by that file's mode tells a retirement, which stands, from an accident, which it repairs.
        self._fence_fd: int | None = None

    def create(self) -> None:
        """Make whatever is missing, or raise `Outranked` if the host has retired."""
        if self._fence_fd is not None:
            if stat.S_IMODE(os.fstat(self._fence_fd).st_mode) == _RETIRED_MODE:
                raise Outranked
            os.close(self._fence_fd)
        for path in (self.path, self._workloads, self.trash):
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._fence_fd = os.open(self.fence, os.O_RDWR | os.O_CREAT, 0o600)

    def inner_folders(self) -> list[Path]:
        """All that have to go through the trash before `remove` can succeed."""
        paths = {*self._workloads.iterdir(), *self.path.iterdir()} - {self._workloads, self.trash}
        return [path for path in paths if path.is_dir() and not path.is_symlink()]

    def remove(self) -> None:
        """Remove its files and its empty folders, then itself and its parent if they are empty."""
        assert self._fence_fd is not None
        self.fence.unlink()  # Before the mark, so that no later agent finds a marked one.
        os.fchmod(self._fence_fd, _RETIRED_MODE)
        for path in [*self._workloads.iterdir(), *self.path.iterdir()]:
            with suppress(OSError):
                path.unlink()
        for path in (self._workloads, self.trash, self.path, self.path.parent):
            with suppress(OSError):
                path.rmdir()

    def allocation_ids(self) -> set[str]:
        return {path.name for path in self._workloads.iterdir() if is_uuid(path.name)}

    def folder(self, allocation_id: str) -> WorkloadFolder:
        return WorkloadFolder(self._workloads / allocation_id)
