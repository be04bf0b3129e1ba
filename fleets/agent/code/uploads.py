"""The files in which a supervisor awaits uploads, and which any agent fills.

The supervisor creates each one empty, named for its hash and size. How much has arrived is the file's
size, so a new agent goes on where the last one stopped.
"""

from __future__ import annotations

import errno
import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..control import Switchboard
from ..folder import WorkloadFolder
from ..polling import NEVER
from ..protocol import PIECE_BYTES, Blob
from ..runtime import StartFailed, pause_unless_told


class AwaitedUpload(NamedTuple):
    folder: Path
    hash: str
    size: int

    @classmethod
    def of(cls, blob: Blob, folder: WorkloadFolder) -> AwaitedUpload:
        return cls(folder.uploads, blob["hash"], blob["size"])

    @property
    def path(self) -> Path:
        return self.folder / f"{self.hash}-{self.size}"

    def ask(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self.path.touch()

    def first_missing_offset(self) -> int:
        """Its size, if nothing more is wanted."""
        try:
            arrived = self.path.stat().st_size
        except OSError:
            return self.size
        return self.size if arrived >= self.size else arrived - arrived % PIECE_BYTES

    def write(self, offset: int, piece: bytes) -> None:
        """Two agents that overlap write the same bytes to the same place."""
        with self.path.open("r+b") as file:
            file.seek(offset)
            file.write(piece)

    def give_up(self, error_number: int | None) -> None:
        """The cause goes in the name, which needs no room on a full disk."""
        with suppress(OSError):
            self.path.rename(self.path.with_suffix(f".{error_number or errno.EIO}"))
        with suppress(OSError):
            self.path.unlink()

    def await_whole(self, switchboard: Switchboard) -> Path:
        """With no time limit of its own: this outlasts an outage for as long as the server keeps the job."""
        while self.first_missing_offset() < self.size:
            pause_unless_told(switchboard, NEVER)
        if not self.path.exists():
            raise StartFailed(f"Cannot fetch the job's code: {self._why_given_up()}.")
        digest = hashlib.sha256()
        with self.path.open("rb") as file:
            while block := file.read(4 * PIECE_BYTES):
                digest.update(block)
                pause_unless_told(switchboard)
        if digest.hexdigest() != self.hash:
            raise StartFailed("Cannot fetch the job's code: what arrived does not match its hash.")
        return self.path

    def _why_given_up(self) -> str:
        numbers = (int(path.suffix[1:]) for path in self.folder.glob(f"{self.path.name}.*"))
        number = next(numbers, errno.EIO)
        return "the server no longer has the upload" if number == errno.ENODATA else os.strerror(number)


def awaited_uploads(folder: WorkloadFolder) -> list[AwaitedUpload]:
    try:
        names = [path.name.partition("-") for path in folder.uploads.iterdir()]
    except OSError:
        return []
    return [AwaitedUpload(folder.uploads, digest, int(size)) for digest, _, size in names if size.isdecimal()]
