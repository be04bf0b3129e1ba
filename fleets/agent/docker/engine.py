"""A client of the Docker Engine API on its Unix socket.

It speaks HTTP/1.0, where a body is all that comes until the connection closes. That spares every agent
the memory and start-up time of `http.client`, which loads OpenSSL.
"""

from __future__ import annotations

import json
import os
import socket
from contextlib import closing
from select import POLLIN
from typing import Any, Callable, Mapping
from urllib.parse import quote, urlencode

from ..polling import deadline_in, is_due, wait

_PREFERRED_VERSION = (1, 41)
_ANSWER_SECONDS = 60
_QUICK_SECONDS = 2
_READ_BYTES = 64 * 1024

# Sleeps until the descriptor is readable or the deadline comes, perhaps less, and says whether it is.
Waiter = Callable[[int, float], bool]


class EngineError(Exception):
    """The message is the cause in words, without a full stop."""


class EngineAway(EngineError):
    """No answer came, so the request may or may not have taken effect."""


class EngineRefused(EngineError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message.strip().rstrip("."))
        self.status = status


def _wait_for(fd: int, deadline: float) -> bool:
    return bool(wait({fd: POLLIN}, deadline))


class Reply:
    """The body of one answer, as it arrives."""

    def __init__(self, connection: socket.socket, waiter: Waiter) -> None:
        self._socket = connection
        self._waiter = waiter

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def has_news(self) -> bool:
        """Whether more of it, or its end, has come."""
        return _wait_for(self.fileno(), 0)

    def read_status(self, deadline: float) -> int:
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            # Byte by byte, so that the body stays in the socket, where poll() sees it.
            if not (byte := self.read(deadline, size=1)):
                raise EngineAway("the Docker engine hung up")
            head += byte
        status = head.partition(b" ")[2][:3]
        if not status.isdigit():
            raise EngineAway("the Docker engine's socket does not speak HTTP")
        return int(status)

    def read(self, deadline: float, *, size: int = _READ_BYTES) -> bytes:
        """Return the next piece, or nothing at the end."""
        while not self._waiter(self.fileno(), deadline):
            if is_due(deadline):
                raise EngineAway("the Docker engine has stalled")
        try:
            return self._socket.recv(size)
        except ConnectionError:
            return b""

    def read_all(self, deadline: float) -> bytes:
        with closing(self):
            return b"".join(iter(lambda: self.read(deadline), b""))

    def close(self) -> None:
        self._socket.close()


class Engine:
    def __init__(self, *, seconds: float = _ANSWER_SECONDS, waiter: Waiter = _wait_for) -> None:
        self.seconds = seconds  # How long it may keep a caller waiting.
        self._waiter = waiter
        self._prefix = ""

    def call(
        self, method: str, path: str, query: Mapping[str, object] | None = None, body: object = None
    ) -> Any:
        """Return the answer's JSON."""
        return _parse(self.open(method, path, query, body).read_all(deadline_in(self.seconds)))

    def command(self, method: str, path: str, query: Mapping[str, object] | None = None) -> None:
        """For a request whose answer is only a status."""
        self.open(method, path, query).close()

    def open(
        self,
        method: str,
        path: str,
        query: Mapping[str, object] | None = None,
        body: object = None,
        headers: Mapping[str, str] | None = None,
    ) -> Reply:
        """Return once the engine has accepted the request."""
        self._prefix = self._prefix or self._negotiate()
        target = self._prefix + quote(path, safe="/:@") + (f"?{urlencode(query)}" if query else "")
        try:
            return self._send(method, target, body, headers or {})
        except EngineAway:
            self._prefix = ""  # It may come back upgraded.
            raise

    def _negotiate(self) -> str:
        """Choose the version nearest to ours among those that the engine accepts."""
        answer = _parse(self._send("GET", "/version", None, {}).read_all(deadline_in(self.seconds)))
        try:
            oldest, newest = (
                tuple(map(int, answer[field].split("."))) for field in ("MinAPIVersion", "ApiVersion")
            )
        except (KeyError, TypeError, ValueError):
            raise EngineAway("the Docker engine does not tell its API version") from None
        return "/v" + ".".join(map(str, min(max(_PREFERRED_VERSION, oldest), newest)))

    def _send(self, method: str, target: str, body: object, headers: Mapping[str, str]) -> Reply:
        content = b"" if body is None else json.dumps(body).encode()
        fields = {"Host": "docker", "Content-Type": "application/json", "Content-Length": len(content)}
        lines = [f"{name}: {value}" for name, value in {**fields, **headers}.items()]
        head = "\r\n".join([f"{method} {target} HTTP/1.0", *lines, "", ""])
        reply = Reply(self._deliver(head.encode() + content), self._waiter)
        deadline = deadline_in(self.seconds)
        try:
            status = reply.read_status(deadline)
            if status >= 300:
                raise EngineRefused(status, _complaint(reply.read_all(deadline)) or f"HTTP status {status}")
        except BaseException:
            reply.close()
            raise
        return reply

    def _deliver(self, request: bytes) -> socket.socket:
        path = _socket_path()
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(self.seconds)
        try:
            connection.connect(path)
            connection.sendall(request)
        except OSError as error:
            connection.close()
            raise EngineAway(f"cannot reach the Docker engine at {path}: {error.strerror or error}") from None
        return connection


def quick_engine() -> Engine:
    """For the agent itself, which has other things to attend to."""
    return Engine(seconds=_QUICK_SECONDS)


def engine_answers() -> bool:
    try:
        quick_engine().open("GET", "/_ping").close()
    except EngineError:
        return False
    return True


def _socket_path() -> str:
    address = os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock"
    scheme, _, path = address.partition("://")
    if scheme != "unix":  # An engine elsewhere has neither this host's files nor its GPUs.
        raise EngineAway("DOCKER_HOST does not name a Unix socket")
    return path


def _parse(content: bytes) -> Any:
    try:
        return json.loads(content)
    except ValueError:
        raise EngineAway("the Docker engine's answer was cut short") from None


def _complaint(content: bytes) -> str:
    try:
        return str(json.loads(content)["message"])
    except (KeyError, TypeError, ValueError):
        return content.decode(errors="replace")
