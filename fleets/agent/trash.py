"""Removes released folders in another process, since a large one takes minutes."""

from __future__ import annotations

import fcntl
import os
import stat
from contextlib import suppress
from pathlib import Path

from .detach import run_detached
from .polling import NEVER, deadline_in, is_due

_GATHER_SECONDS = 0.25  # One fork then serves a whole burst of short jobs.


class Trash:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.empty_at = 0.0 if any(path.iterdir()) else NEVER

    def discard(self, folder: Path) -> None:
        with suppress(OSError):  # If it is still there, the next Sync finds it again.
            folder.rename(self._path / os.urandom(8).hex())
        self.empty_at = min(self.empty_at, deadline_in(_GATHER_SECONDS))

    def empty_if_due(self) -> None:
        if is_due(self.empty_at):
            self.empty_at = NEVER
            with suppress(OSError):  # With no process to spare, it waits for the next release.
                run_detached(self._empty)

    def _empty(self) -> None:
        fcntl.flock(os.open(self._path, os.O_RDONLY), fcntl.LOCK_EX)  # One remover at a time.
        for root in self._path.iterdir():
            _remove_tree(root)


def _remove_tree(root: Path) -> None:
    """Remove all that can be, however deep or read-only, following no link and entering no mount."""
    pending = [root]
    emptied = []
    while pending:
        directory = pending.pop()
        with suppress(OSError):
            pending += _empty_directory(directory, root)
        emptied.append(directory)
    for directory in reversed(emptied):
        with suppress(OSError):
            directory.rmdir()


def _empty_directory(directory: Path, root: Path) -> list[Path]:
    """Delete the files, and move the subdirectories up into `root` so that no path grows long."""
    moved = []
    for entry in list(os.scandir(directory)):
        path = Path(entry.path)
        with suppress(OSError):
            if entry.is_dir(follow_symlinks=False):
                path.chmod(entry.stat().st_mode | stat.S_IRWXU)
                moved.append(path.rename(root / os.urandom(8).hex()))  # A mount point refuses to move.
            else:
                path.unlink()
    return moved
