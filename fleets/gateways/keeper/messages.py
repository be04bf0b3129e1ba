"""HTTP as nginx passes it on: well formed, and one request for each connection."""

import json
from dataclasses import dataclass
from http import HTTPStatus

_CLAIMS_OF_ORIGIN = ("x-forwarded-", "x-real-ip", "forwarded")
_SET_BY_NGINX = ("x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")


class Answer(Exception):
    """The gateway's own."""

    def __init__(self, status: int, body: str | dict[str, object]) -> None:
        self.status = HTTPStatus(status)
        self.body = {"detail": body} if isinstance(body, str) else body

    def __bytes__(self) -> bytes:
        content = json.dumps(self.body).encode()
        lines = [
            f"HTTP/1.1 {self.status.value} {self.status.phrase}",
            "Content-Type: application/json",
            f"Content-Length: {len(content)}",
            *(["WWW-Authenticate: Bearer"] if self.status is HTTPStatus.UNAUTHORIZED else []),
        ]
        return "\r\n".join([*lines, "", ""]).encode() + content


@dataclass
class Head:
    method: str
    target: str
    headers: list[tuple[str, str]]

    @classmethod
    def parse(cls, data: bytes) -> "Head":
        first, *lines = data.decode("latin-1").removesuffix("\r\n\r\n").split("\r\n")
        method, _, rest = first.partition(" ")
        parts = (line.partition(": ") for line in lines)
        return cls(method, rest.rpartition(" ")[0], [(name, value) for name, _, value in parts])

    def __bytes__(self) -> bytes:
        lines = [
            f"{self.method} {self.target} HTTP/1.1",
            *(f"{name}: {value}" for name, value in self.headers),
        ]
        return "\r\n".join([*lines, "", ""]).encode("latin-1")

    def get(self, name: str) -> str:
        return next((value for known, value in self.headers if known.lower() == name.lower()), "")

    def remove(self, name: str) -> None:
        self.headers = [header for header in self.headers if header[0].lower() != name.lower()]

    def count(self, name: str) -> int:
        return sum(_as_read(known) == _as_read(name) for known, _ in self.headers)

    def remove_claims_of_origin(self) -> None:
        self.headers = [
            (name, value)
            for name, value in self.headers
            if name.lower() in _SET_BY_NGINX or not _as_read(name).startswith(_CLAIMS_OF_ORIGIN)
        ]

    @property
    def may_be_repeated(self) -> bool:
        has_body = self.get("Transfer-Encoding") or self.get("Content-Length") not in ("", "0")
        return self.method in ("GET", "HEAD", "OPTIONS") and not has_body and not self.get("Upgrade")


def _as_read(name: str) -> str:
    """nginx, as some services do, reads `_` as `-`."""
    return name.lower().replace("_", "-")
