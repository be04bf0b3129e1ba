"""The agent of an SSH host. Setting a host up, reconnecting and upgrading its agent are the same steps."""

import asyncio
import base64
import secrets
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.resources import files
from uuid import UUID

import asyncssh

from fleets.link.bundle import bundle_of
from fleets.link.channel import HostError
from fleets.ssh.connection import SshConnection, as_host_error, opening_channel
from fleets.ssh.hosts import Route

MAX_NOISE_BYTES = 1024 * 1024
_COMMAND_NOT_FOUND = 127


class _Streams(asyncssh.SSHClientSession[bytes]):
    """asyncssh's own would stall once the errors, which nobody awaits, had filled the window."""

    def __init__(self) -> None:
        self.output: asyncio.Queue[bytes] = asyncio.Queue()  # Empty bytes are its end.
        self.last_errors = b""
        self.has_room, self.has_closed = asyncio.Event(), asyncio.Event()
        self.has_room.set()

    def data_received(self, data: bytes, datatype: int | None) -> None:
        if datatype == asyncssh.EXTENDED_DATA_STDERR:
            self.last_errors = (self.last_errors + data)[-2000:]
        elif data:
            self.output.put_nowait(data)

    def eof_received(self) -> bool:
        self.output.put_nowait(b"")
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self.output.put_nowait(b"")
        self.has_closed.set()
        self.has_room.set()

    def pause_writing(self) -> None:
        self.has_room.clear()

    def resume_writing(self) -> None:
        self.has_room.set()


class SshChannel:
    _session: asyncssh.SSHClientChannel[bytes]
    _streams: _Streams

    def __init__(
        self,
        instance_id: UUID,
        route: Route,
        pinned_keys: dict[str, str],
        *,
        errand: Sequence[str],
        is_booting: bool,
        package: str = "fleets.agent",
    ) -> None:
        self._package = package
        self._errand = errand
        self._instance_id = instance_id
        self._connection = SshConnection(route, pinned_keys, is_booting=is_booting)
        self._marker = f"dstackd-{secrets.token_hex(4)}"
        self._unread = b""

    @property
    def step(self) -> str:
        return self._connection.step

    @property
    def host_keys(self) -> dict[str, str]:
        return self._connection.host_keys

    async def open(self) -> None:
        bundle = bundle_of(self._package)
        arguments = f"{self._marker} {self._instance_id} {bundle.name} {len(bundle.content)}"
        with as_host_error():
            connection = await self._connection.open()
            self._connection.step = "Starting Python through the user's shell profile"
            self._streams = _Streams()
            command = f"{_bootstrap_command()} {arguments} {' '.join(self._errand)}"
            with opening_channel():
                self._session, _ = await connection.create_session(
                    lambda: self._streams, command, encoding=None
                )
        while (said := await self._read_marked_line()) != "running":
            self._connection.step = "Installing the agent"
            if said != "send":
                raise HostError(said.removeprefix("failed "))
            with suppress(HostError):  # What it says next tells more.
                await self.send(bundle.content)
        self._connection.step = "Starting the agent"

    async def receive(self) -> bytes:
        data, self._unread = self._unread, b""
        return data or await self._receive()

    async def send(self, data: bytes) -> None:
        with as_host_error():
            self._session.write(data)
        await self._streams.has_room.wait()

    def close(self) -> None:
        self._connection.close()

    async def _read_marked_line(self) -> str:
        """Skip whatever the shell's profile prints."""
        while True:
            _, marker, rest = self._unread.partition(f"\n{self._marker} ".encode())
            line, newline, rest = rest.partition(b"\n")
            if marker and newline:
                self._unread = rest
                return line.decode(errors="replace")
            if len(self._unread) > MAX_NOISE_BYTES:
                raise HostError("The user's shell profile prints without end.")
            self._unread += await self._receive()

    async def _receive(self) -> bytes:
        if data := await self._streams.output.get():
            return data
        with suppress(TimeoutError):  # The exit status and the last errors follow the end of output.
            async with asyncio.timeout(1):
                await self._streams.has_closed.wait()
        raise HostError(self._why_it_ended())

    def _why_it_ended(self) -> str:
        status, errors = self._session.get_exit_status(), self._streams.last_errors
        if status in (None, -1):
            return "The connection was closed."
        if status == _COMMAND_NOT_FOUND and b"python3" in errors:
            return "The host has no `python3` on the user's PATH. Install Python 3.8 or later."
        lines = (errors.strip() or self._unread.strip()).decode(errors="replace").splitlines()
        return f"It ended with status {status}" + (f": {lines[-1][-300:]}" if lines else ".")


@cache
def _bootstrap_command() -> str:
    """Has nothing in it that any login shell would read differently."""
    source = files("fleets.ssh").joinpath("bootstrap.py").read_bytes()
    packed = base64.b64encode(zlib.compress(source)).decode()
    return f"exec python3 -I -S -c \"import base64,zlib;exec(zlib.decompress(base64.b64decode('{packed}')))\""
