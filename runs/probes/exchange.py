"""A probe's request, and the reading of its answer."""

from urllib.parse import quote

import httptools

from dstackd.core.streams import Reader
from runs.decisions.probes import ProbeSpec, is_valid_header

MAX_ANSWER_BYTES = 1024 * 1024
_PIECE_BYTES = 64 * 1024
_FRAMING = ("content-length", "transfer-encoding")


class ProbeFailed(Exception):
    """The message completes "the probe ...", and quotes neither the request nor the answer."""


class CutShort(ProbeFailed):
    """The replica has hung up, or the way to it has broken."""


def build_request(probe: ProbeSpec, port: int) -> bytes:
    body = (probe.body or "").encode()
    own = [(header.name, header.value.strip()) for header in probe.headers]
    for number, (name, value) in enumerate(own, 1):
        if not is_valid_header(name, value):
            raise ProbeFailed(f"cannot be sent, as its header {number} has a character that HTTP forbids")
    defaults = {"Host": f"localhost:{port}", "User-Agent": "dstackd", "Accept": "*/*", "Connection": "close"}
    given = {name.lower() for name, _ in own}
    headers = [(name, value) for name, value in defaults.items() if name.lower() not in given]
    headers += [(name, value) for name, value in own if name.lower() not in _FRAMING]
    if body or probe.method in ("post", "put", "patch"):
        headers.append(("Content-Length", str(len(body))))
    target = quote(probe.url.partition("#")[0], safe="%/?:@!$&'()*+,;=[]")
    lines = [f"{probe.method.upper()} {target} HTTP/1.1", *(f"{name}: {value}" for name, value in headers)]
    return "\r\n".join([*lines, "", ""]).encode() + body


async def read_status(reader: Reader, *, is_head: bool) -> int:
    """Read to the end of the answer, or as much as is enough, and keep none of it."""
    answer, size = _Answer(is_head=is_head), 0
    while not answer.is_complete and size < MAX_ANSWER_BYTES:
        data = await reader.read(_PIECE_BYTES)
        size += len(data)
        answer.feed(data)
    if answer.status is None:
        raise ProbeFailed("got headers without end")
    return answer.status


class _Answer:
    def __init__(self, *, is_head: bool) -> None:
        self.status: int | None = None
        self.is_complete = False
        self._is_head = is_head
        self._is_framed = False
        self._parser = httptools.HttpResponseParser(self)

    def feed(self, data: bytes) -> None:
        if not data:
            if self.status is None or self._is_framed:
                raise CutShort("was cut off before the end of an answer")
            self.is_complete = True
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            if not self.is_complete:
                raise ProbeFailed("got an answer that is not HTTP") from None

    def on_header(self, name: bytes, value: bytes) -> None:
        self._is_framed |= name.lower().decode("latin-1") in _FRAMING

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if self.status is None and (status >= 200 or status == 101):  # The others announce an answer.
            self.status = status
            self.is_complete = self._is_head

    def on_message_complete(self) -> None:
        self.is_complete = self.status is not None
