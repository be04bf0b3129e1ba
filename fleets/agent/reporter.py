"""Tells the link, once each and in order, that a workload started, what it printed and how it ended."""

from __future__ import annotations

import zlib

from .allocation import Allocation
from .connection import Connection
from .folder import Outcome, WorkloadFolder
from .protocol import MAX_CHUNK_BYTES, OUTPUT_WINDOW_BYTES


class _Cursor:
    """How much of one allocation this connection has been told."""

    def __init__(self, allocation: Allocation, offset: int) -> None:
        self.allocation = allocation
        self.offset = offset
        self.told_pull = False
        self.told_start = False

    @property
    def has_output(self) -> bool:
        return self.offset < self.allocation.output_size


class Reporter:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._cursors: dict[str, _Cursor] = {}  # In the order of their turns.
        self._unacknowledged_bytes = 0

    @property
    def can_send_output(self) -> bool:
        return self._next_in_turn() is not None

    def follow(self, allocation_id: str, allocation: Allocation, offset: int) -> None:
        self._cursors[allocation_id] = _Cursor(allocation, offset)

    def forget(self, allocation_id: str) -> None:
        self._cursors.pop(allocation_id, None)

    def acknowledge(self, size: int) -> None:
        self._unacknowledged_bytes = max(self._unacknowledged_bytes - size, 0)

    def report(self) -> None:
        """Send every start and end that is due, but one chunk at most, so that news is never far behind."""
        for allocation_id, cursor in self._cursors.items():
            if cursor.allocation.is_pulling and not cursor.told_pull:
                self._connection.send({"type": "pulling", "id": allocation_id})
                cursor.told_pull = True
            if cursor.allocation.started and not cursor.told_start:
                self._send_start(cursor.allocation.folder)
                cursor.told_start = True
        if (next_id := self._next_in_turn()) is not None:
            self._send_chunk(next_id)
        for allocation_id, cursor in list(self._cursors.items()):
            if cursor.allocation.outcome and not cursor.has_output:
                self.send_ending(allocation_id, cursor.allocation.outcome)

    def send_ending(self, allocation_id: str, outcome: Outcome) -> None:
        self.forget(allocation_id)
        self._connection.send(
            {
                "type": "ended",
                "id": allocation_id,
                "ending": outcome.ending,
                "started": outcome.started,
                "exit_status": outcome.exit_status,
                "message": outcome.message,
            }
        )

    def _send_start(self, folder: WorkloadFolder) -> None:
        claim = folder.read_claim()
        door = claim.door if claim else ""
        self._connection.send(
            {"type": "started", "id": folder.allocation_id, "ports": folder.read_ports(), "door": door}
        )

    def _next_in_turn(self) -> str | None:
        if self._unacknowledged_bytes >= OUTPUT_WINDOW_BYTES or self._connection.is_congested:
            return None
        return next((key for key, cursor in self._cursors.items() if cursor.has_output), None)

    def _send_chunk(self, allocation_id: str) -> None:
        cursor = self._cursors[allocation_id] = self._cursors.pop(allocation_id)  # To the back of the queue.
        room = min(MAX_CHUNK_BYTES, OUTPUT_WINDOW_BYTES - self._unacknowledged_bytes)
        data = cursor.allocation.folder.read_output(cursor.offset, room)
        if not data:  # The file was removed under us.
            cursor.allocation.output_size = cursor.offset
            return
        self._connection.send(
            {"type": "output", "id": allocation_id, "offset": cursor.offset, "size": len(data)},
            zlib.compress(data, 1),
        )
        cursor.offset += len(data)
        self._unacknowledged_bytes += len(data)
