"""A client of the Docker Engine API on its Unix socket.

It speaks HTTP/1.0, where a body is all that comes until the connection closes. That spares every agent
the memory and start-up time of `http.client`, which loads OpenSSL. Only an upload is HTTP/1.1.
"""

from __future__ import annotations

import binascii
import json
import os
import socket
from contextlib import closing, contextmanager
from select import POLLIN
from typing import Any, Callable, Iterable, Iterator, Mapping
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
        self.headers: dict[str, str] = {}  # By their names in lower case.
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
        lines = (line.partition(":") for line in head.decode("latin-1").split("\r\n")[1:-2])
        self.headers = {name.lower(): value.strip() for name, _, value in lines}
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

    def write(self, data: bytes) -> None:
        """Go on with the request. May raise `OSError`."""
        self._socket.sendall(data)

    def wait_on_writes(self) -> None:
        """Without a limit, for a program that takes its input when it likes."""
        self._socket.settimeout(None)

    def end_writes(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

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
        with self._addressing(path, query) as target:
            return self._send(method, target, body, headers or {})

    def upload(self, path: str, query: Mapping[str, object], pieces: Iterable[bytes]) -> None:
        """PUT a tar archive of any size. For a file, `pieces` is `iter(partial(file.read, size), b"")`."""
        fields = {"Content-Type": "application/x-tar", "Transfer-Encoding": "chunked", "Connection": "close"}
        with self._addressing(path, query) as target:
            reply = Reply(self._deliver(_head(f"PUT {target} HTTP/1.1", fields)), self._waiter)
            with closing(reply):
                for chunk in _chunks(pieces):
                    if not self._send_chunk(reply, chunk):
                        break
                self._check(reply)

    def stat(self, container_path: str, path: str) -> Any:
        """Return a file's `name`, `size`, `mode` (as Go has it), `mtime` and `linkTarget`, if it exists."""
        try:
            reply = self.open("HEAD", f"{container_path}/archive", {"path": path})
        except EngineRefused as error:
            if error.status == 404:
                return None
            raise
        with closing(reply):
            return _parse(binascii.a2b_base64(reply.headers.get("x-docker-container-path-stat", "")))

    @contextmanager
    def _addressing(self, path: str, query: Mapping[str, object] | None) -> Iterator[str]:
        self._prefix = self._prefix or self._negotiate()
        try:
            yield self._prefix + quote(path, safe="/:@") + (f"?{urlencode(query)}" if query else "")
        except EngineAway:
            self._prefix = ""  # It may come back upgraded.
            raise

    def _send_chunk(self, reply: Reply, chunk: bytes) -> bool:
        """Say whether the engine takes more. It may refuse, and hang up, before it has read all."""
        if self._waiter(reply.fileno(), 0):
            return False
        try:
            reply.write(chunk)
        except socket.timeout:
            raise EngineAway("the Docker engine has stalled") from None
        except OSError:
            return False
        return True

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
        fields = {"Content-Type": "application/json", "Content-Length": len(content), **headers}
        reply = Reply(self._deliver(_head(f"{method} {target} HTTP/1.0", fields) + content), self._waiter)
        try:
            self._check(reply)
        except BaseException:
            reply.close()
            raise
        return reply

    def _check(self, reply: Reply) -> None:
        deadline = deadline_in(self.seconds)
        status = reply.read_status(deadline)
        if status >= 300:
            raise EngineRefused(status, _complaint(reply.read_all(deadline)) or f"HTTP status {status}")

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


def _head(request_line: str, fields: Mapping[str, object]) -> bytes:
    lines = [f"{name}: {value}" for name, value in fields.items()]
    return "\r\n".join([request_line, "Host: docker", *lines, "", ""]).encode()


def _chunks(pieces: Iterable[bytes]) -> Iterator[bytes]:
    for piece in filter(None, pieces):  # An empty chunk is the end.
        yield b"%x\r\n%b\r\n" % (len(piece), piece)
    yield b"0\r\n\r\n"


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
