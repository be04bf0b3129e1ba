"""An SSH connection to a host, perhaps through a jump host, with both host keys checked."""

import io
import socket
from contextlib import suppress
from functools import lru_cache
from typing import cast

import paramiko

from fleets.link.channel import HostError
from fleets.ssh.hosts import Login, Route

CONNECT_SECONDS = 10
# A machine that boots drops packets, and the kernel would wait longer and longer before it sends another.
BOOTING_CONNECT_SECONDS = 1.5
# Only a backstop: the link closes a connection whose set-up takes too long.
STEP_SECONDS = 60

_KEY_CLASSES: dict[str, type[paramiko.PKey]] = {
    "ed25519": paramiko.Ed25519Key,
    "ecdsa": paramiko.ECDSAKey,
    "rsa": paramiko.RSAKey,
}


class SshConnection:
    def __init__(self, route: Route, pinned_keys: dict[str, str], *, is_booting: bool) -> None:
        self._connect_seconds = BOOTING_CONNECT_SECONDS if is_booting else CONNECT_SECONDS
        self.step = "Connecting"
        self.host_keys = dict(pinned_keys)  # "type fingerprint", for "host" and "jump".
        self._route = route
        self._socket: socket.socket | None = None
        self._transports: list[paramiko.Transport] = []
        self._is_aborted = False

    def open(self) -> paramiko.Transport:
        host, jump = self._route.host, self._route.jump
        first = jump or host
        self.step = f"Connecting to {'the jump host ' if jump else ''}{first}"
        self._socket = socket.create_connection((first.hostname, first.port), self._connect_seconds)
        self._socket.settimeout(CONNECT_SECONDS)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._is_aborted:
            self.abort()
        if jump is None:
            return self._sign_in(self._socket, host, "host")
        outer = self._sign_in(self._socket, jump, "jump")
        self.step = f"Connecting to {host} from the jump host {jump}"
        tunnel = outer.open_channel(
            "direct-tcpip", (host.hostname, host.port), ("127.0.0.1", 0), timeout=STEP_SECONDS
        )
        return self._sign_in(cast(paramiko.Channel, _Tunnel(tunnel)), host, "host")

    def abort(self) -> None:
        """From any thread, without blocking. Whatever waits on the connection fails."""
        self._is_aborted = True
        if self._socket is not None:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.abort()
        for transport in reversed(self._transports):
            transport.close()
        if self._socket is not None:
            self._socket.close()

    def _sign_in(
        self, stream: socket.socket | paramiko.Channel, login: Login, role: str
    ) -> paramiko.Transport:
        whom = f"the jump host {login}" if role == "jump" else str(login)
        self.step = f"The SSH handshake with {whom}"
        transport = paramiko.Transport(stream)
        self._transports.append(transport)
        transport.banner_timeout = transport.handshake_timeout = transport.auth_timeout = STEP_SECONDS
        if role in self.host_keys:
            _prefer_key_type(transport, self.host_keys[role].split()[0])
        transport.start_client()
        self._check_host_key(transport.get_remote_server_key(), role)
        self.step = f"Signing in to {whom} as {login.user}"
        try:
            transport.auth_publickey(login.user, _load_key(login.key.type, login.key.openssh))
        except paramiko.AuthenticationException:
            if not transport.is_active():
                raise EOFError from None
        if not transport.is_authenticated():
            raise HostError(
                "The host did not accept the key. Check `user`, `identity_file` and authorized_keys."
            )
        stream.settimeout(5)  # paramiko's own 0.1 s would wake each idle connection ten times a second.
        return transport

    def _check_host_key(self, key: paramiko.PKey, role: str) -> None:
        shown = f"{key.get_name()} {key.fingerprint}"
        if (pinned := self.host_keys.setdefault(role, shown)) != shown:
            raise HostError(
                f"Its host key has changed from {pinned} to {shown}, so it may be another machine. "
                "If that is expected, delete the instance and apply the fleet again."
            )


class _Tunnel:
    """A channel of the jump host, as a socket. Paramiko expects that closing one never fails."""

    def __init__(self, channel: paramiko.Channel) -> None:
        self._channel = channel

    def __getattr__(self, name: str) -> object:
        return getattr(self._channel, name)

    def close(self) -> None:
        with suppress(EOFError, OSError, paramiko.SSHException):  # It tells the jump host, which may be gone.
            self._channel.close()


def _prefer_key_type(transport: paramiko.Transport, key_type: str) -> None:
    """A host that has gained a key of a better type must still show the one that is pinned."""
    options = transport.get_security_options()
    prefix = "rsa-sha2-" if key_type == "ssh-rsa" else key_type
    options.key_types = sorted(options.key_types, key=lambda name: not name.startswith(prefix))


@lru_cache(maxsize=16)
def _load_key(key_type: str, openssh: str) -> paramiko.PKey:
    return _KEY_CLASSES[key_type].from_private_key(io.StringIO(openssh))
