"""The first hop, which a client takes for a jump host. Its user name is a submission's id."""

import asyncio
import logging
import socket
from contextlib import closing, suppress
from typing import Any
from uuid import UUID

import asyncssh
from django.db import DatabaseError, InterfaceError
from django.utils import timezone

from dstackd.core.async_database import in_database
from dstackd.core.streams import BROKEN, PIECE_BYTES, abort, copy
from runs.attach.job_server import JobServer, Means
from runs.attach.presence import note_attached
from runs.attach.rights import GuestList, bare_key, load_guest_lists

LAST_WORD_SECONDS = 0.5  # For the second hop's reason to pass through: the user sees only that one.

logger = logging.getLogger(__name__)


class Gate(asyncssh.SSHServer):
    """Checks the key. Whatever address the client then asks for, it gets that job's server."""

    job_id: UUID
    _connection: asyncssh.SSHServerConnection

    def __init__(self, means: Means, open_gates: set["Gate"]) -> None:
        self._means = means
        self._open_gates = open_gates
        self._lists: dict[UUID, GuestList | None] = {}  # A client may try many keys.
        self._is_signed_in = self._is_turned_out = False
        self._servers: set[JobServer] = set()

    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        self._connection = conn

    def connection_lost(self, exc: Exception | None) -> None:
        self._open_gates.discard(self)

    def public_key_auth_supported(self) -> bool:
        return True

    async def validate_public_key(self, username: str, key: asyncssh.SSHKey) -> bool:
        try:
            job_id = UUID(username)
            if job_id not in self._lists:
                self._lists = {job_id: (await in_database(load_guest_lists, [job_id])).get(job_id)}
        except ValueError:
            return False
        except (DatabaseError, InterfaceError):
            raise asyncssh.DisconnectError(
                asyncssh.DISC_SERVICE_NOT_AVAILABLE, "The server's database is away."
            ) from None
        guests, offered = self._lists[job_id], bare_key(key.export_public_key().decode())
        # A key is checked before its signature is. One that was offered alongside must change nothing.
        if self._is_signed_in or guests is None or offered not in guests.users_by_key:
            return False
        self.job_id, self._key, self._guests = job_id, offered, guests
        return True

    async def auth_completed(self) -> None:
        self._is_signed_in = True
        if not self._connection.is_closed():
            self._open_gates.add(self)
            logger.info("User %s attached to job %s", self._guests.users_by_key[self._key], self.job_id)
            with suppress(DatabaseError, InterfaceError):
                await in_database(note_attached, [self.job_id], now=timezone.now())

    def review(self, guests: GuestList | None) -> None:
        if guests is None or self._key not in guests.users_by_key:
            self._is_turned_out = True
            for server in self._servers:
                server.disconnect("You may no longer attach to this job.")
            asyncio.get_running_loop().call_later(LAST_WORD_SECONDS, self._connection.abort)
        elif guests.is_over:
            for server in self._servers:
                server.leave()

    def connection_requested(self, dest_host: str, dest_port: int, orig_host: str, orig_port: int) -> Any:
        return not self._is_turned_out and self._carry

    async def _carry(self, reader: asyncssh.SSHReader[bytes], writer: asyncssh.SSHWriter[bytes]) -> None:
        near, far = socket.socketpair()
        server = JobServer(self._means, self.job_id, self._guests.names)
        with near, closing(writer), suppress(*BROKEN):
            from_server, to_server = await asyncio.open_connection(sock=near, limit=PIECE_BYTES)
            self._servers.add(server)
            tasks = [
                asyncio.ensure_future(server.serve(far)),
                asyncio.ensure_future(copy(reader, to_server)),
                asyncio.ensure_future(copy(from_server, writer)),
            ]
            try:
                await asyncio.wait(tasks[1:], return_when=asyncio.FIRST_COMPLETED)
            finally:
                self._servers.remove(server)
                abort(to_server)
                for task in tasks[1:]:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
