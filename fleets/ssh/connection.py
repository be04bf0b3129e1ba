"""An SSH connection to a host, perhaps through a jump host, with both host keys checked."""

import asyncio
import getpass
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path

import asyncssh

from dstackd.core.streams import FAST_CIPHERS
from fleets.link.channel import HostError, describe_os_error
from fleets.ssh.hosts import Login, Route

CONNECT_SECONDS = 10
# A machine that boots drops packets, and the kernel would wait longer and longer before it sends another.
BOOTING_CONNECT_SECONDS = 1.5
KEEPALIVES = 8

# No certificates, since it is the key itself that is pinned.
_HOST_KEY_ALGORITHMS = (
    *("ssh-ed25519", "ecdsa-sha2-nistp256", "ecdsa-sha2-nistp384", "ecdsa-sha2-nistp521"),
    *("rsa-sha2-512", "rsa-sha2-256"),
)

# asyncssh insists on a name and a home, which an account in a container may lack. It uses neither.
try:
    getpass.getuser()
except (KeyError, OSError):
    os.environ["LOGNAME"] = "dstackd"
try:
    Path.home()
except RuntimeError:
    os.environ["HOME"] = "/"


class SshConnection:
    """Beyond the TCP connection, its caller sets the time limit. With a `patience`, it notices silence."""

    def __init__(
        self, route: Route, pinned_keys: dict[str, str], *, is_booting: bool = False, patience: float = 0
    ) -> None:
        self.step = "Connecting"
        self.host_keys = dict(pinned_keys)  # "type fingerprint", for "host" and "jump".
        self._route, self._patience = route, patience
        self._connect_seconds = BOOTING_CONNECT_SECONDS if is_booting else CONNECT_SECONDS
        self._opened: list[asyncssh.SSHClientConnection] = []

    async def open(self) -> asyncssh.SSHClientConnection:
        """Raises `OSError` or `asyncssh.Error`."""
        host, jump = self._route.host, self._route.jump
        if jump is None:
            self.step = f"Connecting to {host}"
            return await self._sign_in(host, "host", None)
        self.step = f"Connecting to the jump host {jump}"
        tunnel = await self._sign_in(jump, "jump", None)
        self.step = f"Connecting to {host} from the jump host {jump}"
        with opening_channel():
            return await self._sign_in(host, "host", tunnel)

    def close(self) -> None:
        for connection in reversed(self._opened):
            connection.abort()

    async def _sign_in(
        self, login: Login, role: str, tunnel: asyncssh.SSHClientConnection | None
    ) -> asyncssh.SSHClientConnection:
        with ExitStack() as on_failure:
            stream = None if tunnel else on_failure.enter_context(await _dial(login, self._connect_seconds))
            connection = await asyncssh.connect(
                login.hostname,
                login.port,
                sock=stream,
                tunnel=tunnel,
                username=login.user,
                client_keys=[_load_key(login.key.openssh)],
                preferred_auth="publickey",
                client_factory=lambda: _Handshake(self, login, role),
                known_hosts=([], [], []),
                server_host_key_algs=_pinned_first(self.host_keys.get(role, "")),
                encryption_algs="^" + ",".join(FAST_CIPHERS),
                compression_algs=None,
                keepalive_interval=self._patience / KEEPALIVES,
                keepalive_count_max=KEEPALIVES,
                # Nothing of the server's own account may play a part.
                config=None,
                agent_path=None,
                gss_host=None,
                x509_trusted_certs=None,
                x509_trusted_cert_paths=None,
            )
            on_failure.pop_all()
        self._opened.append(connection)
        return connection


async def _dial(login: Login, seconds: float) -> socket.socket:
    """Each of the name's addresses gets that long, since one may drop all packets."""
    loop, failure = asyncio.get_running_loop(), OSError("The name has no address")
    for family, kind, _, _, address in await loop.getaddrinfo(
        login.hostname, login.port, type=socket.SOCK_STREAM
    ):
        try:
            with ExitStack() as on_failure:
                stream = on_failure.enter_context(socket.socket(family, kind))
                stream.setblocking(False)
                async with asyncio.timeout(seconds):
                    await loop.sock_connect(stream, address)
                on_failure.pop_all()
                return stream
        except OSError as error:
            failure = error
    raise failure


class _Handshake(asyncssh.SSHClient):
    def __init__(self, connection: SshConnection, login: Login, role: str) -> None:
        self._connection, self._user, self._role = connection, login.user, role
        self._whom = f"the jump host {login}" if role == "jump" else str(login)

    def connection_made(self, conn: asyncssh.SSHClientConnection) -> None:
        self._connection.step = f"The SSH handshake with {self._whom}"

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        shown = f"{key.get_algorithm()} {key.get_fingerprint()}"
        if (pinned := self._connection.host_keys.setdefault(self._role, shown)) != shown:
            raise asyncssh.HostKeyNotVerifiable(
                f"Its host key has changed from {pinned} to {shown}, so it may be another machine. "
                "If that is expected, delete the instance and apply the fleet again."
            )
        self._connection.step = f"Signing in to {self._whom} as {self._user}"
        return True


@contextmanager
def opening_channel() -> Iterator[None]:
    """asyncssh fails an assertion if the connection ends just as the host grants the channel."""
    try:
        yield
    except AssertionError:
        raise asyncssh.ChannelOpenError(asyncssh.OPEN_CONNECT_FAILED, "SSH connection closed") from None


@contextmanager
def as_host_error() -> Iterator[None]:
    try:
        yield
    except asyncssh.PermissionDenied:
        raise HostError(
            "The host did not accept the key. Check `user`, `identity_file` and authorized_keys."
        ) from None
    except asyncssh.ChannelOpenError as error:
        raise HostError(f"The request was refused: {error.reason}.") from None
    except asyncssh.ConnectionLost:
        raise HostError("The connection was closed.") from None
    except (asyncssh.Error, ValueError) as error:  # The latter for a name that cannot be encoded.
        raise HostError(f"{str(error).rstrip('.')}.") from None
    except OSError as error:
        raise HostError(describe_os_error(error)) from None


def _pinned_first(pin: str) -> list[str]:
    """A host that has gained a key of a better type must still show the one that is pinned."""
    key_type = pin.partition(" ")[0]
    prefix = "rsa-sha2-" if key_type == "ssh-rsa" else key_type
    return sorted(_HOST_KEY_ALGORITHMS, key=lambda name: not name.startswith(prefix))


@lru_cache(maxsize=16)
def _load_key(openssh: str) -> asyncssh.SSHKey:
    return asyncssh.import_private_key(openssh, unsafe_skip_rsa_key_validation=True)  # It was, when applied.
