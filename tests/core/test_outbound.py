import socket
import ssl
import subprocess
import sys
import threading
from datetime import timedelta

import pytest

from dstackd.core.outbound import Endpoint, NoAnswer, post_json
from tests.support.receivers import Receiver, answer, hang, stream

OK = b"HTTP/1.1 200 OK\r\n"
BRIEF, AMPLE = timedelta(seconds=0.2), timedelta(seconds=60)

MISBEHAVIOUR = {
    "hangs": (hang, BRIEF, "within 0.2 s"),
    "drips its head": (stream(OK + b"X-Slow: ", b"a", 0.02), BRIEF, "within 0.2 s"),
    "drips its body": (stream(OK + b"\r\n", b"a", 0.02), BRIEF, "within 0.2 s"),
    "floods its body": (stream(OK + b"\r\n", b"a" * 9999), AMPLE, "too long"),
    "announces a terabyte": (
        stream(OK + b"Content-Length: 1099511627776\r\n\r\n", b"a" * 9999),
        AMPLE,
        "too long",
    ),
    "never gets past 100": (stream(b"", b"HTTP/1.1 100 Continue\r\n\r\n" * 99), AMPLE, "too long|not valid"),
    "speaks something else": (lambda handler: handler.wfile.write(b"SSH-2.0\r\n"), AMPLE, "not valid HTTP"),
    "hangs up": (lambda handler: None, AMPLE, "connection failed"),
}


def post(url, time_limit=AMPLE, **options):
    return post_json(Endpoint.parse(url), b"{}", time_limit=time_limit, **options)


@pytest.mark.parametrize(("respond", "limit", "words"), MISBEHAVIOUR.values(), ids=MISBEHAVIOUR.keys())
def test_a_server_that_misbehaves_is_left(respond, limit, words):
    with Receiver(respond) as receiver, pytest.raises(NoAnswer, match=words):
        post(receiver.url, limit, max_body_bytes=1000)


def test_a_body_that_nobody_wants_is_not_waited_for():
    with Receiver(stream(OK + b"\r\n", b"a", 0.02)) as receiver:
        assert post(receiver.url).status == 200


def test_no_redirect_is_followed_and_no_proxy_used(monkeypatch):
    with Receiver() as other, Receiver(answer(307, Location=other.url)) as receiver:
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, other.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert post(receiver.url.replace("//", "//ann:p%40ss@") + "/é?a=%20#b").status == 307
    (posted,) = receiver.posted
    assert (posted.path, posted.headers["Authorization"]) == ("/%C3%A9?a=%20", "Basic YW5uOnBAc3M=")
    assert other.posted == []


def test_a_name_is_looked_up_once_and_only_chosen_addresses_are_dialled(monkeypatch):
    resolve, asked = socket.getaddrinfo, []
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, *rest, **more: asked.append(host) or resolve(host, *rest, **more)
    )

    def refuse(addresses):
        raise NoAnswer("refused")

    with Receiver() as receiver:
        url = f"http://localhost:{receiver.server_port}"
        with pytest.raises(NoAnswer, match="refused"):
            post(url, choose=refuse)
        post(url, choose=lambda addresses: [it for it in addresses if it.version == 4])
    assert asked == ["localhost", "localhost"]
    assert [posted.headers["Host"] for posted in receiver.posted] == [url.removeprefix("http://")]


def test_a_resolver_that_hangs_is_left(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: released.wait() and [])
    with pytest.raises(NoAnswer, match="cannot be resolved"):
        post("http://localhost", BRIEF)
    released.set()


def test_a_certificate_must_be_trusted_and_for_the_host(tmp_path):
    pem = tmp_path / "own.pem"
    key = ["-newkey", "ed25519", "-nodes", "-keyout", tmp_path / "key"]
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(["openssl", "req", "-x509", *key, *names, "-out", pem], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem, tmp_path / "key")
    trusting = """
import sys, datetime
from dstackd.core.outbound import *
for host in ("127.0.0.1", "localhost"):
    try:
        endpoint, limit = Endpoint.parse(f"https://{host}:{sys.argv[1]}"), datetime.timedelta(seconds=60)
        print(post_json(endpoint, b"{}", time_limit=limit, choose=lambda _: [ip_address("127.0.0.1")]).status)
    except NoAnswer as error:
        print(error)
"""
    with Receiver(tls=tls) as receiver:
        with pytest.raises(NoAnswer, match="certificate is not trusted"):
            post(receiver.url.replace("http", "https"))
        command = [sys.executable, "-c", trusting, str(receiver.server_port)]
        right, wrong = subprocess.check_output(command, env={"SSL_CERT_FILE": pem}, text=True).splitlines()
    assert (right, len(receiver.posted)) == ("200", 1)
    assert "another host" in wrong
