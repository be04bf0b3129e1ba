"""Requests and answers, as the operations see them."""

import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Request:
    query: dict[str, str]
    body: Any  # JSON, or a file that holds an archive.
    registry_auth: str | None

    def flag(self, name: str) -> bool:
        return self.query.get(name) in ("1", "true", "True")


@dataclass(frozen=True)
class Answer:
    status: int
    content: Any = None
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Stream:
    """A 200 whose body comes piece by piece. Bytes are sent as they are, anything else as a line of JSON."""

    pieces: Iterator[Any]
    content_type: str = "application/json"
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Hijack:
    """A 200 after which the connection is `serve`'s. What the client sent before the answer may be lost."""

    serve: Callable[[socket.socket], None]
    content_type: str


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
