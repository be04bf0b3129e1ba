"""Visiting a workload: a program run inside it, or a connection to one of its ports."""

import asyncio
import socket
import struct
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import UUID

import asyncssh
from django.db import DatabaseError, InterfaceError

from dstackd.core.async_database import in_database
from dstackd.core.streams import BROKEN, PIECE_BYTES, Reader, Writer
from fleets.agent.protocol import FrameDecoder, ProtocolError, encode_frame
from fleets.agent.visits.guests import CannotVisit
from fleets.agent.visits.protocol import Request
from fleets.models import Allocation
from fleets.ssh.forwarding import HostConnections
from fleets.statuses import Desired

ANSWER_SECONDS = 60
_WINDOW_BYTES = 2**20  # A stream with a slow reader holds a few of these.
_OPENED = encode_frame({"type": "opened"})


@dataclass
class _Door:
    instance_id: UUID
    is_local: bool
    address: str
    has_shortcut: bool = False  # Its ports are the host's, and may be reached without a relay.
    is_next_door: bool | None = None  # It shares this process's network.


class Doors:
    def __init__(self) -> None:
        self._hosts = HostConnections()
        self._known: dict[UUID, _Door] = {}

    async def visit(self, allocation_id: UUID, request: Request) -> tuple[Reader, Writer]:
        """Return the streams once the request is granted. Raises `CannotVisit`."""
        try:
            if allocation_id not in self._known:
                self._known[allocation_id] = await in_database(_find_door, allocation_id)
            door = self._known[allocation_id]
            try:
                async with asyncio.timeout(ANSWER_SECONDS):
                    return await _ask(*await self._knock(door), request)
            except (*BROKEN, ProtocolError) as error:
                await in_database(_find_door, allocation_id)  # Its end would explain it better.
                raise CannotVisit(_explain(door, error)) from None
        except (DatabaseError, InterfaceError):
            raise CannotVisit("The server's database is away. Try again.") from None

    def learn(self, allocation: Allocation) -> None:
        """Reach it without the database from now on."""
        instance, is_local = allocation.instance, allocation.instance.local_machine_id is not None
        self._known[allocation.id] = _Door(
            instance.id, is_local, allocation.door, allocation.is_on_host_network
        )
        self._hosts.learn(instance)

    async def connect(self, allocation_id: UUID, port: int) -> tuple[Reader, Writer]:
        """Like a visit to the port, but cheaper where `learn` has shown a way. Raises `CannotVisit`."""
        door = self._known.get(allocation_id)
        if door is not None and door.has_shortcut:
            try:
                if streams := await self._take_shortcut(door, port):
                    return streams
            except BROKEN as error:
                raise CannotVisit(_explain(door, error)) from None
        return await self.visit(allocation_id, {"type": "connect", "port": port})

    def forget_all_but(self, allocation_ids: Iterable[UUID]) -> None:
        self._known = {known: self._known[known] for known in allocation_ids if known in self._known}
        self._hosts.close_all_but({door.instance_id for door in self._known.values()})

    async def _take_shortcut(self, door: _Door, port: int) -> tuple[Reader, Writer] | None:
        """None leaves it to the door, which also tries IPv6, and explains a refusal."""
        if not door.is_local:
            with suppress(asyncssh.ChannelOpenError):
                return await self._hosts.open(
                    door.instance_id,
                    lambda host: host.open_connection("127.0.0.1", port, window=_WINDOW_BYTES),
                )
            return None
        if door.is_next_door is None:
            door.is_next_door = await _shares_network(door)
        with suppress(ConnectionError):
            if door.is_next_door:
                return await asyncio.open_connection("127.0.0.1", port, limit=PIECE_BYTES)
        return None

    async def _knock(self, door: _Door) -> tuple[Reader, Writer]:
        if door.is_local:
            return await asyncio.open_unix_connection(door.address, limit=PIECE_BYTES)
        return await self._hosts.open(door.instance_id, lambda host: host.open_unix_connection(door.address))


async def _shares_network(door: _Door) -> bool:
    """A worker in another container may share the data folder, and still have a `localhost` of its own."""
    _, writer = await asyncio.open_unix_connection(door.address)
    try:
        peer = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        return Path(f"/proc/{struct.unpack('3i', peer)[0]}/ns/net").samefile("/proc/self/ns/net")
    except OSError:
        return False
    finally:
        writer.close()


def _find_door(allocation_id: UUID) -> _Door:
    columns = ("ending", "desired", "door", "instance_id", "instance__local_machine_id")
    row = Allocation.objects.filter(id=allocation_id).values_list(*columns, named=True).first()
    if row is not None and (row.ending or row.desired in (Desired.STOP, Desired.KILL)):
        raise CannotVisit("The job has ended." if row.ending else "The job is being stopped.")
    if row is None or not row.door:
        raise CannotVisit("The job has not started yet.")
    return _Door(row.instance_id, row.instance__local_machine_id is not None, row.door)


async def _ask(reader: Reader, writer: Writer, request: Request) -> tuple[Reader, Writer]:
    try:
        writer.write(encode_frame(request))
        answer = await reader.readexactly(len(_OPENED))  # No more: a port's own bytes may follow.
        if answer == _OPENED:
            return reader, writer
        decoder = FrameDecoder(PIECE_BYTES)
        while not (frames := decoder.feed(answer)):
            if not (answer := await reader.read(PIECE_BYTES)):
                raise EOFError
        raise CannotVisit(str(frames[0][0].get("message")))
    except BaseException:
        writer.close()
        raise


def _explain(door: _Door, error: Exception) -> str:
    if isinstance(error, EOFError | ProtocolError):
        return "The job is ending, or its host has no process to spare."
    if isinstance(error, TimeoutError):
        return "The job's host does not answer."
    if door.is_local:
        return "The job is ending, or it is on the local fleet of another machine or user than this server's."
    if isinstance(error, asyncssh.ChannelOpenError):
        return (
            "The job is ending, or its host's sshd forbids forwarding. "
            "It needs `AllowTcpForwarding` and `AllowStreamLocalForwarding`, and a key without `restrict`."
        )
    cause = getattr(error, "reason", None) or getattr(error, "strerror", None) or error
    return f"The server cannot reach the job's host: {cause}."
