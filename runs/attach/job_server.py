"""The second hop: an SSH server that stands for one job. The gate has checked who is calling."""

import asyncio
import math
import socket
import time
from collections.abc import Callable, Container, Coroutine
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from uuid import UUID

import asyncssh
from asyncssh.stream import SSHTCPStreamSession

from dstackd.core.streams import BROKEN, Reader, Writer, abort, copy
from fleets.agent.visits.guests import CannotVisit
from fleets.doors import Doors
from runs.attach.logs import LOGS_PORT, OutputNews, serve_logs
from runs.attach.sessions import Session

# For a client to ask for an ended job's log. It must be gone before a retry's first pause is over.
LINGER_SECONDS = 8
# OpenSSH tells only a server of its own name that it reads a session no more.
_VERSION = "OpenSSH_compatible dstackd"
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1", "0.0.0.0", "::")

UserReader = asyncssh.SSHReader[bytes]
UserWriter = asyncssh.SSHWriter[bytes]
Handler = Callable[[UserReader, UserWriter], Coroutine[Any, Any, None]]


@dataclass(frozen=True)
class Means:
    """What all connections of an endpoint share."""

    options: asyncssh.SSHServerConnectionOptions
    doors: Doors
    output_news: OutputNews


class JobServer(asyncssh.SSHServer):
    def __init__(self, means: Means, job_id: UUID, names: Container[str]) -> None:
        self._means = means
        self._job_id = job_id
        self._names = names
        self._tasks: set[asyncio.Task[None]] = set()
        self._writers: set[Writer] = set()  # To doors, for forwards that have not begun.
        self._connection: asyncssh.SSHServerConnection | None = None
        self._leave_at = math.inf

    async def serve(self, connection: socket.socket) -> None:
        options = self._means.options
        await asyncssh.run_server(
            connection, options=options, server_factory=lambda: self, server_version=_VERSION
        )

    def disconnect(self, why: str) -> None:
        if self._connection is not None:
            self._connection.disconnect(asyncssh.DISC_BY_APPLICATION, why)

    def leave(self, *, within: float = LINGER_SECONDS) -> None:
        """The job is over. Client 0.20.7 never closes its tunnel, and would use it again for a retry."""
        self._leave_at = min(self._leave_at, time.monotonic() + within)
        self._leave_if_idle()

    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        self._connection = conn

    def begin_auth(self, username: str) -> bool:
        return False

    def connection_lost(self, exc: Exception | None) -> None:
        self._connection = None
        for task in self._tasks:
            task.cancel()
        for writer in self._writers:
            abort(writer)

    def session_requested(self) -> Session:
        return Session(partial(self._means.doors.visit, self._job_id), self._start)

    def connection_requested(self, dest_host: str, dest_port: int, orig_host: str, orig_port: int) -> Any:
        if dest_host.lower() not in _LOOPBACK_NAMES and dest_host.lower() not in self._names:
            raise asyncssh.ChannelOpenError(
                asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED, "Only the job's own ports can be forwarded."
            )
        if dest_port == LOGS_PORT:
            return self._stream_session(self._show_log)
        return self._open_forward(dest_port)

    async def _show_log(self, reader: Reader, writer: Writer) -> None:
        if await serve_logs(self._job_id, self._means.output_news, reader, writer):
            self.leave(within=0)

    async def _open_forward(self, port: int) -> SSHTCPStreamSession[bytes]:
        try:
            if not 0 < port < 65536:
                raise CannotVisit(f"{port} is not a port.")
            from_job, to_job = await self._means.doors.visit(self._job_id, {"type": "connect", "port": port})
        except CannotVisit as error:
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_CONNECT_FAILED, str(error)) from None
        self._writers.add(to_job)
        if self._connection is None:
            to_job.close()
        return self._stream_session(partial(self._forward, from_job, to_job))

    async def _forward(
        self, from_job: Reader, to_job: Writer, from_user: UserReader, to_user: UserWriter
    ) -> None:
        self._writers.discard(to_job)
        is_delivered = False
        try:
            async with asyncio.TaskGroup() as group:
                download = group.create_task(copy(from_job, to_user))
                await copy(from_user, to_job)
                closed = group.create_task(to_user.wait_closed())
                await asyncio.wait([download, closed], return_when=asyncio.FIRST_COMPLETED)
                download.cancel()
                closed.cancel()
            is_delivered = True
        except* BROKEN:
            pass
        finally:
            if is_delivered:
                to_job.close()
            else:
                abort(to_job)

    def _stream_session(self, handler: Handler) -> SSHTCPStreamSession[bytes]:
        async def handle(reader: UserReader, writer: UserWriter) -> None:
            with closing(writer), suppress(*BROKEN):
                await handler(reader, writer)

        return SSHTCPStreamSession(lambda reader, writer: self._start(handle(reader, writer)))

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        """It ends with the connection, even while it waits for a job that takes no input."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        self._leave_if_idle()

    def _leave_if_idle(self) -> None:
        if not self._tasks and time.monotonic() >= self._leave_at:
            self.disconnect("The job has ended.")
