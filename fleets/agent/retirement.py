"""Leaving a fleet: the workloads go first, then their files, then the state directory itself."""

from __future__ import annotations

import fcntl
import os
from pathlib import Path

from .fence import Fence
from .polling import NEVER, deadline_in, is_due
from .protocol import Retire, Sync
from .reconciler import Reconciler
from .state import StateDir
from .trash import Trash

_LOOK_SECONDS = 0.02
_REMOVER_START_SECONDS = 2  # The time that it is given to take its lock.


class Retirement:
    """Never waits, so that pings are answered however long a large folder takes."""

    def __init__(
        self, order: Retire, state: StateDir, fence: Fence, trash: Trash, reconciler: Reconciler
    ) -> None:
        self.look_at = 0.0
        self._stamp = order["epoch"], order["generation"]
        self._state = state
        self._fence = fence
        self._trash = trash
        self._reconciler = reconciler
        self._remover_due_at = NEVER
        nothing: Sync = {
            "type": "sync",
            "epoch": order["epoch"],
            "generation": order["generation"],
            "sample_seconds": NEVER,
            "allocations": {},
        }
        reconciler.apply(nothing)

    def advance(self) -> bool:
        """Take the next step, and return whether it was the last. May raise `Outranked`."""
        self.look_at = deadline_in(_LOOK_SECONDS)
        if not self._reconciler.is_empty:
            return False
        with self._fence.admit(*self._stamp):
            if self._remover_due_at == NEVER:
                self._discard_folders()
            if not self._is_trash_done():
                return False
            self._state.remove()
        return True

    def _discard_folders(self) -> None:
        for folder in self._state.inner_folders():
            self._trash.discard(folder)
        self._trash.empty_at = 0.0
        self._remover_due_at = deadline_in(_REMOVER_START_SECONDS)

    def _is_trash_done(self) -> bool:
        if not any(self._state.trash.iterdir()):
            return True
        # What its remover left, such as a mount, is not ours to remove.
        return is_due(self._remover_due_at) and not _is_locked(self._state.trash)


def _is_locked(folder: Path) -> bool:
    fd = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(fd)
    return False
