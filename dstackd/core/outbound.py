"""One POST to a server that cannot be trusted to behave. It follows no redirect and uses no proxy.

Libraries time each read by itself, so a server that drips could hold their thread for ever. Here one
deadline covers the look-up, the connection and every byte.
"""

import base64
import http.client
import io
import re
import socket
import ssl
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any
from urllib.parse import quote, unquote_to_bytes, urlsplit

MAX_HEAD_BYTES = 64 * 1024

Address = IPv4Address | IPv6Address


class NoAnswer(Exception):
    """Its message is a clause that holds nothing of the URL or of the answer, so it is safe to show."""


@dataclass(frozen=True)
class Endpoint:
    is_secure: bool
    host: str
    port: int
    target: str = field(repr=False)
    login: str | None = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> "Endpoint":
        """Raises a `ValueError` that holds nothing of the URL."""
        if re.search(r"[\x00-\x20\x7f\\]", url):
            raise ValueError("has a space, a backslash or a control character")
        if not url.lower().startswith(("https://", "http://")):
            raise ValueError("must begin with https:// or http://")
        try:
            parts = urlsplit(url)
            host, port = (parts.hostname or "").encode("idna").decode(), parts.port
        except ValueError:
            host, port = "", None
        if not re.fullmatch(r"[a-z0-9_.:-]{1,253}", host) or port == 0:
            raise ValueError("has no valid host and port")
        is_secure = parts.scheme == "https"
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        user_info = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        login = None if parts.username is None else base64.b64encode(user_info).decode()
        target = quote(target, safe="!$%&'()*+,/:;=?@[]")
        return cls(is_secure, host, port or (443 if is_secure else 80), target, login)

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == (443 if self.is_secure else 80) else f"{host}:{self.port}"


@dataclass(frozen=True)
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes


def look_up(host: str, time_limit: timedelta) -> list[Address]:
    """In a thread, since the resolver takes no time limit. It gives up by itself, later."""
    with suppress(ValueError):
        return [ip_address(host)]
    found: Future[list[Address]] = Future()

    def resolve() -> None:
        try:
            entries = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
            found.set_result(list(dict.fromkeys(ip_address(entry[4][0]) for entry in entries)))
        except (OSError, ValueError) as error:
            found.set_exception(error)

    threading.Thread(target=resolve, name="look-up", daemon=True).start()
    try:
        return found.result(time_limit.total_seconds())
    except (OSError, ValueError):
        raise NoAnswer("its host name cannot be resolved") from None


def post_json(
    endpoint: Endpoint,
    body: bytes,
    *,
    time_limit: timedelta,
    headers: Mapping[str, str] | None = None,
    max_body_bytes: int = 0,
    choose: Callable[[Sequence[Address]], Sequence[Address]] = list,
) -> Answer:
    """It connects only to addresses that `choose` returns. With no `max_body_bytes`, it reads no body."""
    deadline = time.monotonic() + time_limit.total_seconds()
    addresses = choose(look_up(endpoint.host, time_limit))
    try:
        with closing(_connect(endpoint, addresses, deadline)) as connected:
            wire = _Wire(connected, deadline, MAX_HEAD_BYTES + max_body_bytes)
            wire.send(_head(endpoint, headers or {}, len(body)) + body)
            return _read_answer(wire, with_body=max_body_bytes > 0)
    except TimeoutError:
        raise NoAnswer(f"it did not answer within {time_limit.total_seconds():g} s") from None
    except ssl.SSLCertVerificationError:
        raise NoAnswer("its certificate is not trusted, has expired or is for another host") from None
    except ssl.SSLError:
        raise NoAnswer("its TLS connection failed") from None
    except OSError as error:
        raise NoAnswer(f"the connection failed ({(error.strerror or 'closed').lower()})") from None
    except (http.client.HTTPException, ValueError):
        raise NoAnswer("its answer is not valid HTTP") from None


def _connect(endpoint: Endpoint, addresses: Sequence[Address], deadline: float) -> socket.socket:
    """Each address gets its share of the time, so that a silent one hides no other."""
    for position, address in enumerate(addresses[:-1]):
        with suppress(OSError):
            plain = _dial(address, endpoint.port, _time_left(deadline) / (len(addresses) - position))
            break
    else:
        plain = _dial(addresses[-1], endpoint.port, _time_left(deadline))
    if not endpoint.is_secure:
        return plain
    with plain:  # Wrapping takes the descriptor over.
        plain.settimeout(_time_left(deadline))  # For the whole handshake.
        return _tls_context().wrap_socket(plain, server_hostname=endpoint.host.rstrip("."))


def _dial(address: Address, port: int, seconds: float) -> socket.socket:
    plain = socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6)
    try:
        plain.settimeout(seconds)
        plain.connect((str(address), port))
    except OSError:
        plain.close()
        raise
    return plain


@cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


def _head(endpoint: Endpoint, headers: Mapping[str, str], length: int) -> bytes:
    fields = {
        "Host": endpoint.authority,
        "User-Agent": "dstackd",
        "Accept": "application/json",
        "Content-Type": "application/json",
        "Content-Length": str(length),
        "Connection": "close",
        **({"Authorization": f"Basic {endpoint.login}"} if endpoint.login else {}),
        **headers,
    }
    lines = [f"POST {endpoint.target} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items())]
    return "\r\n".join([*lines, "", ""]).encode()


def _read_answer(wire: "_Wire", *, with_body: bool) -> Answer:
    with http.client.HTTPResponse(wire, method="POST") as response:  # type: ignore[arg-type]
        response.begin()
        body = bytearray()
        # In parts, since one read would set aside as much memory as the answer announces.
        while with_body and (part := response.read(MAX_HEAD_BYTES)):
            body += part
        return Answer(response.status, response.headers, bytes(body))


def _time_left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds


class _Wire(io.RawIOBase):
    """A socket as `HTTPResponse` wants it, with a deadline and a limit on what is read."""

    def __init__(self, connected: socket.socket, deadline: float, max_bytes: int) -> None:
        self._socket, self._deadline, self._bytes_left = connected, deadline, max_bytes

    def send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            self._socket.settimeout(_time_left(self._deadline))
            rest = rest[self._socket.send(rest) :]

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._socket.settimeout(_time_left(self._deadline))
        count = self._socket.recv_into(buffer)
        self._bytes_left -= count
        if self._bytes_left < 0:
            raise NoAnswer("its answer is too long")
        return count
