"""The agent of an SSH host. Setting a host up, reconnecting and upgrading its agent are the same steps."""

import base64
import secrets
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from uuid import UUID

import paramiko

from fleets.link.bundle import bundle_of
from fleets.link.channel import HostError
from fleets.ssh.connection import STEP_SECONDS, SshConnection
from fleets.ssh.hosts import Route

MAX_NOISE_BYTES = 1024 * 1024
_COMMAND_NOT_FOUND = 127


class SshChannel:
    _session: paramiko.Channel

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
        self._last_errors = b""

    @property
    def step(self) -> str:
        return self._connection.step

    @property
    def host_keys(self) -> dict[str, str]:
        return self._connection.host_keys

    def open(self) -> None:
        with as_host_error():
            transport = self._connection.open()
            self._connection.step = "Starting Python through the user's shell profile"
            self._session = transport.open_session(timeout=STEP_SECONDS)
            bundle = bundle_of(self._package)
            arguments = f"{self._marker} {self._instance_id} {bundle.name} {len(bundle.content)}"
            self._session.exec_command(f"{_bootstrap_command()} {arguments} {' '.join(self._errand)}")
            while (said := self._read_marked_line()) != "running":
                self._connection.step = "Installing the agent"
                if said != "send":
                    raise HostError(said.removeprefix("failed "))
                self._session.sendall(bundle.content)
            self._connection.step = "Starting the agent"

    def receive(self) -> bytes:
        data, self._unread = self._unread, b""
        with as_host_error():
            return data or self._receive()

    def send(self, data: bytes) -> None:
        with as_host_error():
            self._session.sendall(data)

    def abort(self) -> None:
        self._connection.abort()

    def close(self) -> None:
        self._connection.close()

    def _read_marked_line(self) -> str:
        """Skip whatever the shell's profile prints."""
        while True:
            _, marker, rest = self._unread.partition(f"\n{self._marker} ".encode())
            line, newline, rest = rest.partition(b"\n")
            if marker and newline:
                self._unread = rest
                return line.decode(errors="replace")
            if len(self._unread) > MAX_NOISE_BYTES:
                raise HostError("The user's shell profile prints without end.")
            self._unread += self._receive()

    def _receive(self) -> bytes:
        data = self._session.recv(1024 * 1024)
        if not data:
            self._session.status_event.wait(
                1
            )  # The exit status and the last errors follow the end of output.
        while self._session.recv_stderr_ready():  # Left unread, it would use up the channel's window.
            self._last_errors = (self._last_errors + self._session.recv_stderr(65536))[-2000:]
        if not data:
            raise HostError(self._why_it_ended())
        return data

    def _why_it_ended(self) -> str:
        status = self._session.exit_status
        if status == -1:
            return "The connection was closed."
        if status == _COMMAND_NOT_FOUND and b"python3" in self._last_errors:
            return "The host has no `python3` on the user's PATH. Install Python 3.8 or later."
        lines = (self._last_errors.strip() or self._unread.strip()).decode(errors="replace").splitlines()
        return f"It ended with status {status}" + (f": {lines[-1][-300:]}" if lines else ".")


@contextmanager
def as_host_error() -> Iterator[None]:
    try:
        yield
    except paramiko.ChannelException as error:
        raise HostError(f"The request was refused: {error.text}.") from None
    except (paramiko.SSHException, EOFError, UnicodeError) as error:
        raise HostError(f"{str(error).rstrip('.') or 'The connection was closed'}.") from None


@cache
def _bootstrap_command() -> str:
    """Has nothing in it that any login shell would read differently."""
    source = files("fleets.ssh").joinpath("bootstrap.py").read_bytes()
    packed = base64.b64encode(zlib.compress(source)).decode()
    return f"exec python3 -I -S -c \"import base64,zlib;exec(zlib.decompress(base64.b64decode('{packed}')))\""
