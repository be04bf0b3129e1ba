"""A probe's request as a real server reads it, and answers as they come over a socket."""

import asyncio
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from itertools import chain, repeat

import pytest

from runs.decisions.probes import ProbeSpec
from runs.probes.exchange import ProbeFailed, build_request, read_status

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
CLOSE = None
CUT_OFF = "was cut off before the end of an answer"


def received(**fields):
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def handle(self):
            self.raw_requestline = self.rfile.readline()
            assert self.parse_request()
            seen.append((self.command, self.path, dict(self.headers), self.rfile.read(), len(self.headers)))

    ours, theirs = socket.socketpair()
    with theirs:
        with ours:
            ours.sendall(build_request(ProbeSpec(**fields), 8000))
        Handler(theirs, None, None)
    [(method, path, headers, body, number)] = seen
    assert number == len(headers), "a header came twice"
    return method, path, headers, body


def headers(**values):
    return [{"name": name.replace("_", "-"), "value": value} for name, value in values.items()]


def outcome(pieces, *, is_head=False):
    """The connection stays open after the last piece, unless that is `CLOSE`."""
    ours, theirs = socket.socketpair()

    def send():
        with suppress(OSError):
            for piece in pieces:
                theirs.shutdown(socket.SHUT_WR) if piece is CLOSE else theirs.sendall(piece)

    async def read():
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        try:
            return await asyncio.wait_for(read_status(reader, is_head=is_head), 20)
        except ProbeFailed as error:
            return str(error)
        finally:
            writer.close()

    sender = threading.Thread(target=send, daemon=True)
    with theirs:
        sender.start()
        result = asyncio.run(read())
        sender.join()
    return result


def test_a_plain_probe_names_its_host_and_has_no_body():
    usual = {"Host": "localhost:8000", "User-Agent": "dstackd", "Accept": "*/*", "Connection": "close"}
    assert received() == ("GET", "/", usual, b"")


def test_own_headers_replace_the_usual_ones_but_never_the_framing():
    own = headers(host="shop.test", X_Key="k\n", content_length="1", Transfer_Encoding="chunked")

    method, _, got, body = received(method="put", headers=own, body="naïve\r\n")

    assert (method, body) == ("PUT", "naïve\r\n".encode())
    assert (got["host"], got["X-Key"], got["Content-Length"]) == ("shop.test", "k", "8")
    assert got.keys().isdisjoint({"Host", "content-length", "Transfer-Encoding"})


def test_a_post_without_a_body_says_so():
    assert received(method="post")[2]["Content-Length"] == "0"


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("/a b/é?q=1&r=%2F#top", "/a%20b/%C3%A9?q=1&r=%2F"),
        ("/ HTTP/1.1\r\nX: y", "/%20HTTP/1.1%0D%0AX:%20y"),
    ],
)
def test_the_url_is_escaped_once(url, path):
    assert received(url=url)[1] == path


@pytest.mark.parametrize(
    ("name", "value"), [("A", "s3\r\nB: c"), ("A", "s3\nB"), ("A", "s3\0"), ("A\n", "s3"), ("A: b", "s3")]
)
def test_a_header_cannot_add_lines(name, value):
    with pytest.raises(ProbeFailed) as failure:
        build_request(ProbeSpec(headers=[{"name": name, "value": value}]), 8000)

    assert str(failure.value) == "cannot be sent, as its header 1 has a character that HTTP forbids"


ANSWERS = {
    "with a length": ([OK + b"Content-Length: 2\r\n\r\n", b"ok"], 200),
    "chunked": ([CHUNKED + b"2\r\nok\r\n0\r\n\r\n"], 200),
    "ended by hanging up": ([b"HTTP/1.0 503 Busy\r\n\r\nlater", CLOSE], 503),
    "without content": ([b"HTTP/1.1 204 No Content\r\n\r\n"], 204),
    "after early hints": ([b"HTTP/1.1 103 Hints\r\n\r\n", OK + b"Content-Length: 0\r\n\r\n"], 200),
    "followed by noise": ([OK + b"Content-Length: 0\r\n\r\nnoise"], 200),
    "a body without end": (chain([OK + b"\r\n"], repeat(b"x" * 4096)), 200),
    "a header without end": (chain([OK + b"X: "], repeat(b"x" * 4096)), "got headers without end"),
    "hints without end": (repeat(b"HTTP/1.1 103 Hints\r\n\r\n" * 200), "got headers without end"),
    "nothing": ([CLOSE], CUT_OFF),
    "half the headers": ([OK, CLOSE], CUT_OFF),
    "half the body": ([OK + b"Content-Length: 9\r\n\r\nhalf", CLOSE], CUT_OFF),
    "no last chunk": ([CHUNKED + b"2\r\nok\r\n", CLOSE], CUT_OFF),
    "another protocol": ([b"SSH-2.0-OpenSSH\r\n"], "got an answer that is not HTTP"),
}


@pytest.mark.parametrize(("pieces", "expected"), ANSWERS.values(), ids=ANSWERS.keys())
def test_an_answer_is_read_to_its_end_and_no_further(pieces, expected):
    assert outcome(pieces) == expected


def test_the_answer_to_head_has_no_body():
    assert outcome([OK + b"Content-Length: 9\r\n\r\n"], is_head=True) == 200
