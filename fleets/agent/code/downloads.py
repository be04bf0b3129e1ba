"""The agent's part in getting uploads to supervisors: it pulls them over the link, a few pieces at a time."""

from __future__ import annotations

import errno
from collections import deque
from typing import Iterable

from ..allocation import Allocation
from ..connection import Connection
from ..protocol import PIECE_BYTES, PIECE_WINDOW
from .uploads import AwaitedUpload


class Downloads:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._offsets: dict[AwaitedUpload, int] = {}  # The next to ask for.
        self._asked: deque[tuple[Allocation, AwaitedUpload, int]] = deque()  # Answers come in this order.

    def ask(self, allocations: Iterable[Allocation]) -> None:
        """Fill the window. The least left goes first, so that a large upload holds up no small one."""
        owners = {upload: allocation for allocation in allocations for upload in allocation.uploads}
        self._offsets = {
            upload: self._offsets[upload] if upload in self._offsets else upload.first_missing_offset()
            for upload in owners
        }
        while len(self._asked) < PIECE_WINDOW:
            left = {upload: upload.size - at for upload, at in self._offsets.items() if at < upload.size}
            if not left:
                return
            upload = min(left, key=left.__getitem__)
            self._connection.send({"type": "fetch", "hash": upload.hash, "offset": self._offsets[upload]})
            self._asked.append((owners[upload], upload, self._offsets[upload]))
            self._offsets[upload] += PIECE_BYTES

    def take(self, piece: bytes) -> None:
        allocation, upload, offset = self._asked.popleft()
        try:
            if len(piece) != min(PIECE_BYTES, upload.size - offset):
                raise OSError(errno.ENODATA, "")
            upload.write(offset, piece)
            if offset + len(piece) < upload.size:
                return
        except OSError as error:
            upload.give_up(error.errno)
            self._offsets[upload] = upload.size
        allocation.wake()
