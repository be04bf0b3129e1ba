"""What reaches a replica, and what comes back."""

import hashlib
import random
import re
import socket
import time
from contextlib import ExitStack, closing
from http.client import IncompleteRead
from urllib.parse import urlsplit

import psutil
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect as open_websocket

from tests.runs.proxy.marks import shares_server
from tests.support.proxied import connect, fetch
from tests.support.waiting import wait_until

pytestmark = shares_server

OK = "HTTP/1.1 200 OK\r\n"


@pytest.mark.parametrize("target", ["/", "/a%2Fb/%2e%2e//c;d?x=%20&y=a+b?", "/../../admin/", "/%ff"])
def test_a_path_passes_as_it_was_written(service, target):
    assert service.call(target).json["target"] == target


def test_without_strip_prefix_the_service_sees_the_whole_path(launch):
    service = launch(strip_prefix=False).ready()
    seen = service.call("/a?b").json
    assert (seen["target"], seen["headers"].get("x-forwarded-prefix")) == (f"{service.prefix}/a?b", None)


def test_a_missing_final_slash_is_added(service):
    answer = service.call("?a=b", "POST")
    assert (answer.status, answer.headers["Location"]) == (308, f"{service.prefix}/?a=b")


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("/proxy/services/main/nothing/", "Project 'main' has no active service 'nothing'."),
        ("/proxy/services/main", "The proxy serves /proxy/services/<project>/<run>/"),
        ("/proxy/models/main/embeddings", "`models` and `chat/completions`"),
    ],
)
def test_an_unknown_address_is_explained(server, target, words):
    answer = fetch(server.url, target)
    assert answer.status == 404
    assert words in answer.message


def test_of_a_service_on_a_gateway_members_learn_the_address(server, launch):
    service = launch(replicas="0..1", scaling={"metric": "rps", "target": 1})
    move = "UPDATE runs_service SET is_on_gateway = %s, url = 'https://a.gateway.test' WHERE run_id = %s"
    server.query(move, True, service.run["id"])
    try:
        fetch(server.url, "/proxy/models/main/models")  # It reads the routes afresh.
        assert service.call(Authorization=None).status == 401
        assert (
            service.call().message == f"Service '{service.name}' is on a gateway, at https://a.gateway.test"
        )
    finally:
        server.query(move, False, service.run["id"])


def test_the_service_learns_who_called_and_nothing_of_the_hop(service):
    headers = service.headers(Connection="X-Hop, Content-Length", X_Hop="1", TE="trailers", X_Own="kept")
    headers |= {"X-Forwarded-Prefix": "/x", "X_Forwarded_For": "6.6.6.6", "Forwarded": "for=6.6.6.6"}
    headers |= {"X-Forwarded-For": "6.6.6.6, 192.0.2.1", "X-Forwarded-Proto": "https"}  # From a front proxy.
    headers |= {"Host": "gpu.test", "Cookie": "a=1; dstackd_session=s; dstackd_csrf=c; b=2"}

    assert fetch(service.url, f"{service.prefix}/", "POST", b"body", headers).json["headers"] == {
        "host": "gpu.test",
        "x-forwarded-for": "192.0.2.1",
        "x-real-ip": "192.0.2.1",
        "x-forwarded-host": "gpu.test",
        "x-forwarded-proto": "https",
        "x-forwarded-prefix": service.prefix,
        "accept-encoding": "identity",
        "content-length": "4",
        "x-own": "kept",
        "cookie": "a=1; b=2",
    }


ANSWERS = {
    "up to the close": ("GET", "HTTP/1.0 200 OK\r\n\r\nall", 200, b"all"),
    "with a trailer": (
        "GET",
        f"{OK}Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\nT: 1\r\n\r\n",
        200,
        b"a",
    ),
    "after hints": ("GET", f"HTTP/1.1 103 Hints\r\nT: 1\r\n\r\n{OK}Content-Length: 1\r\n\r\na", 200, b"a"),
    "twice": ("GET", f"{OK}Content-Length: 1\r\n\r\na{OK}Content-Length: 1\r\n\r\nb", 200, b"a"),
    "not modified": ("GET", "HTTP/1.1 304 Same\r\nContent-Length: 9\r\n\r\n", 304, b""),
    "a body to HEAD": ("HEAD", f"{OK}Content-Length: 4\r\n\r\nbody", 200, b""),
    "its own error": ("GET", "HTTP/1.1 500 Oh\r\nConnection: T\r\nT: 1\r\n\r\nmine", 500, b"mine"),
}


@pytest.mark.parametrize(("method", "text", "status", "content"), ANSWERS.values(), ids=ANSWERS.keys())
def test_each_form_of_answer_arrives(service, method, text, status, content):
    answer = service.raw(text, method)
    assert (answer.status, answer.content, answer.headers["T"]) == (status, content, None)


@pytest.mark.parametrize(
    "text",
    ["SSH-2.0\r\n", "HTTP/1.1 999 Odd\r\n\r\n", "HTTP/1.1 101 Unasked\r\n\r\n", f"{OK}A: \x01\r\n\r\n"],
)
def test_what_is_not_http_is_a_502(service, text):
    answer = service.raw(text)
    assert (answer.status, "did not answer in HTTP" in answer.message) == (502, True)


@pytest.mark.parametrize(
    "framing", ["Content-Length: 9\r\n\r\nabc", "Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n"]
)
def test_an_answer_that_is_cut_short_does_not_look_whole(service, framing):
    with pytest.raises((IncompleteRead, ConnectionResetError)):
        service.raw(OK + framing)


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("/login?a", "{prefix}/login?a"),
        ("{url}/login", "{prefix}/login"),
        ("{prefix}/login", "{prefix}/login"),
        ("//example.com/a", "//example.com/a"),
        ("login", "login"),
    ],
)
def test_a_redirect_stays_inside_the_service(service, location, expected):
    answer = service.raw(f"HTTP/1.1 302 Found\r\nLocation: {location.format(**vars(service))}\r\n\r\n")
    assert answer.headers["Location"] == expected.format(**vars(service))


@pytest.mark.parametrize("in_chunks", [False, True])
def test_large_bodies_pass_in_constant_memory(server, service, in_chunks):
    piece, count = random.Random(0).randbytes(2**20), 100
    size = {} if in_chunks else {"Content_Length": str(count * len(piece))}
    web, digest, peaks = psutil.Process(server.processes["web"].pid), hashlib.sha256(), []

    def pieces():
        for _ in range(count):
            digest.update(piece)
            peaks.append(web.memory_info().rss)
            yield piece

    assert service.call("/", "PUT", pieces(), **size).json["sha256"] == digest.hexdigest()
    with closing(connect(service.url)) as connection:
        connection.request("GET", f"{service.prefix}/download?mib={count}", headers=service.headers())
        response = connection.getresponse()
        while response.read(2**20):
            time.sleep(0.01)  # Slower than the replica.
            peaks.append(web.memory_info().rss)
    assert (len(peaks), max(peaks) - peaks[0] < 20 * 2**20) == (2 * count, True)


def test_an_answer_may_begin_before_the_request_ends(service):
    with closing(connect(service.url)) as connection:
        connection.putrequest("POST", f"{service.prefix}/mirror")
        for header in service.headers(Transfer_Encoding="chunked").items():
            connection.putheader(*header)
        connection.endheaders(b"3\r\none\r\n")
        response = connection.getresponse()
        assert response.read(3) == b"one"
        connection.send(b"3\r\ntwo\r\n0\r\n\r\n")
        assert response.read() == b"two"
    assert service.call("/early", "POST", bytes(2**23)).status == 413
    assert service.call().json["size"] == 0


def test_events_come_as_they_happen_and_hold_no_database_connection(server, service, tmp_path):
    def connections():
        return sum(each.raddr[1:] == (database_port,) for each in web.net_connections())

    web, database_port = (
        psutil.Process(server.processes["web"].pid),
        server.query("SELECT inet_server_port()")[0][0],
    )
    before = connections()
    with ExitStack() as stack:
        streams = [stack.enter_context(service.events(tmp_path / "gate")) for _ in range(20)]
        assert 0 < connections() <= before + 1  # The cache's second thread may have started.
        (tmp_path / "gate").touch()
        assert {stream.read() for stream in streams} == {b"data: last\n\n"}


def test_a_client_of_http_1_0_gets_no_chunks(open_service, tmp_path):
    with socket.create_connection(("127.0.0.1", urlsplit(open_service.url).port), timeout=60) as client:
        client.sendall(f"GET {open_service.prefix}/events?gate={tmp_path} HTTP/1.0\r\n\r\n".encode())
        body = b"".join(iter(lambda: client.recv(4096), b"")).partition(b"\r\n\r\n")[2]
    assert re.fullmatch(rb"data: \d+\n\ndata: last\n\n", body)


def test_a_websocket_passes_whole(service):
    address = f"ws{service.url.removeprefix('http')}{service.prefix}/socket"
    options = {"additional_headers": service.headers(), "subprotocols": ["a", "b"], "max_size": None}
    with open_websocket(address, proxy=None, **options) as websocket:
        assert (websocket.subprotocol, websocket.recv(30)) == ("b", "null")  # It saw no token.
        for message in ("text", random.Random(0).randbytes(2**21)):
            websocket.send(message)
            assert websocket.recv(30) == message
        websocket.close(4001)
    assert websocket.close_code == 4001

    with open_websocket(address, proxy=None, **options) as websocket:
        websocket.socket.shutdown(socket.SHUT_RDWR)
    wait_until(lambda: service.seen("cut sockets") == 1)
    with pytest.raises(InvalidStatus, match="401"):
        open_websocket(address, proxy=None)


def test_another_upgrade_is_declined(service):
    h2c = {"Connection": "Upgrade", "Upgrade": "h2c"}
    assert "upgrade" not in service.call(**h2c).json["headers"]
    assert "Set the client to HTTP/1.1" in service.call("/", "POST", b"", **h2c, Content_Length="4").message


def test_a_client_that_leaves_frees_its_slot(service):
    before = service.seen("abandoned")
    with service.events(), closing(connect(service.url)) as waiting:
        waiting.request("GET", f"{service.prefix}/late?tag=left", headers=service.headers())
        wait_until(lambda: service.seen("left"))
    wait_until(lambda: service.seen("abandoned") == before + 2)


def test_a_client_that_stalls_frees_its_slot(server, service):
    with closing(connect(server.hasty_url)) as reader, closing(connect(server.hasty_url)) as writer:
        reader.request("GET", f"{service.prefix}/download?mib=1000", headers=service.headers())
        writer.request("PUT", f"{service.prefix}/mirror", b"a", service.headers(Content_Length="1000000"))
        wait_until(lambda: service.seen("cut downloads") and service.seen("cut uploads"))


def test_a_replica_that_never_answers_is_a_504(server, service):
    answer = service.call("/late", url=server.hasty_url)
    assert (answer.status, answer.message) == (504, f"Service '{service.name}' did not answer within 7 s.")
