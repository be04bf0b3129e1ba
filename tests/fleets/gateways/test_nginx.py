"""The configuration, judged by the real nginx."""

import asyncio
import re
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import psutil
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fleets.gateways.keeper.folder import Folder
from fleets.gateways.keeper.nginx import Nginx
from fleets.gateways.keeper.nginx_config import Ports, Server, render, render_server
from fleets.gateways.keeper.programs import Failure, find
from fleets.gateways.sites import MAX_PREFIX_BYTES
from tests.fleets.agent.driver import is_gone
from tests.support.gateways import DOMAIN, Visitor
from tests.support.services import free_port
from tests.support.waiting import wait_until

PIECES = [
    *";{}\"'\\$#~*^ \n\r\t\0é",
    "${host}",
    "; return 418;",
    "} server {",
    "include /nowhere;",
    "a",
    "/",
    ".",
]
TEXT = st.lists(st.sampled_from(PIECES), max_size=6).map("".join) | st.text(max_size=8)
PASSED = 502  # No keeper is there.


def limit(prefix="/", header=None, rps=1 / 60, burst=0):
    return {"prefix": prefix, "header": header, "rps": rps, "burst": burst}


@pytest.fixture(scope="module")
def folder():
    with tempfile.TemporaryDirectory(prefix="gateway-") as path:  # Short, for its sockets.
        folder = Folder(Path(path))
        folder.create()
        yield folder


@pytest.fixture(scope="module")
def ports():
    return Ports(f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}")


@pytest.fixture
def serve(folder, ports, monkeypatch):
    monkeypatch.chdir(folder.path)
    nginx = Nginx(folder, ports)
    yield lambda *servers, is_balanced=False: asyncio.run(nginx.serve(servers, is_balanced=is_balanced))
    master = psutil.Process(int((folder.nginx / "pid").read_text()))
    for process in (family := [master, *master.children()]):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: all(map(is_gone, family)))  # The next test has the same ports.


@pytest.fixture
def visitor(ports):
    return Visitor("127.0.0.1", port=ports.http_number)


def skeleton(folder, ports, server):
    """What nginx accepts and dumps, with every word that is plainly harmless taken out."""
    path = folder.nginx / "tried.conf"
    block = render_server(folder, ports, server, is_balanced=False)
    path.write_text(render(folder, ports, [block], "mark", is_balanced=False))
    dumped = subprocess.run([find("nginx"), "-e", "stderr", "-T", "-c", path], capture_output=True, text=True)
    assert dumped.returncode == 0, dumped.stderr
    return re.sub(r"(?:[A-Za-z0-9_./-]|\\x[0-9a-f]{2})+", "W", dumped.stdout)


@pytest.fixture(scope="module")
def harmless(folder, ports):
    return skeleton(folder, ports, Server("a.b", "1", True, [limit("/", "h", burst=1)]))


@settings(max_examples=60)
@given(field=st.sampled_from(["host", "prefix", "prefix", "header", "id"]), text=TEXT)
@example(field="prefix", text=";" * (MAX_PREFIX_BYTES - 1))
@example(field="host", text="\n")
@example(field="host", text=".".join(["a" * 62] * 4))
@example(field="header", text="a" * 499)
def test_no_text_changes_the_structure_of_the_configuration(folder, ports, harmless, field, text):
    words = {"host": "a", "prefix": "/", "header": "h", "id": "1"}
    words[field] += text
    limits = [limit(words["prefix"], words["header"], rps=2**63 // 60, burst=2**63 - 1)]
    try:
        shown = skeleton(folder, ports, Server(words["host"], words["id"], True, limits))
    except Failure:
        assert field != "prefix"
    else:
        assert shown == harmless


def test_the_longest_prefix_decides_and_is_taken_literally(serve, visitor):
    odd = '/a.b;"$é#*'
    serve(
        Server(
            f"web.{DOMAIN}", "1", False, [limit("/a", rps=1000, burst=99), limit(odd), limit("/h/", "X-K")]
        )
    )

    def twice(path, **headers):
        return [visitor.ask("web", quote(path), **headers)[0] for _ in range(2)]

    assert twice(f"{odd}/more") == [PASSED, 429]
    assert twice(odd.replace(".", "x")) == twice("/h") == twice("/other") == [PASSED, PASSED]
    assert twice("/h/") == twice("/h/", X_K="one") == [PASSED, 429]
    assert visitor.ask("web", "/./%68/")[0] == 429


def test_a_limit_holds_however_the_request_is_written(serve, visitor):
    limits = [limit("/a%20b"), limit("/a%20", rps=1000, burst=99), limit("/t", "Authorization")]
    serve(Server(f"web.{DOMAIN}", "1", False, limits))

    assert [visitor.ask("web", "/a%20b")[0] for _ in range(2)] == [PASSED, 429]
    keys = ("Bearer T", "BEARER T", "bearer  T", "Bearer U")
    assert [visitor.ask("web", "/t", Authorization=key)[0] for key in keys] == [PASSED, 429, 429, PASSED]
    assert {visitor.ask("web", path)[0] for path in ("/t/../x", "/t%2F%2e.%2fx", "/t/..?a")} == {400}
    assert visitor.ask("web", "/x/..y?/../", Cookie="c" * 20_000)[0] == PASSED


def test_a_site_that_nginx_refuses_takes_down_no_other(serve, folder, visitor):
    good = [Server(f"s{number}.{DOMAIN}", str(number), False) for number in range(3)]
    spoiled = folder.certificate(f"spoiled.{DOMAIN}")
    spoiled.parent.mkdir(parents=True)
    spoiled.write_text("half a certificate")

    rejected = serve(Server(f"spoiled.{DOMAIN}", "a", True), *good, Server("a b", "b", False))

    assert rejected.keys() == {f"spoiled.{DOMAIN}", "a b"}
    assert "cannot load certificate" in rejected[f"spoiled.{DOMAIN}"]
    assert [visitor.ask(name)[0] for name in ("s0", "s1", "s2", "spoiled")] == [PASSED] * 3 + [404]


def test_an_nginx_that_was_killed_is_started_again(serve, folder, visitor):
    web = Server(f"web.{DOMAIN}", "1", False)
    serve(web)
    master = psutil.Process(int((folder.nginx / "pid").read_text()))
    master.kill()  # Its workers live on, and hold the ports.

    serve(web, Server(f"new.{DOMAIN}", "2", False))

    assert visitor.ask("new")[0] == PASSED


def test_behind_a_balancer_only_what_came_by_https_is_served(serve, folder, visitor):
    serve(Server(f"web.{DOMAIN}", "1", True, [limit()]), is_balanced=True)

    def ask(scheme, client):
        return visitor.ask("web", X_Forwarded_Proto=scheme, X_Forwarded_For=client)[0]

    assert int(re.findall(r"keepalive_timeout (\d+)", (folder.nginx / "nginx.conf").read_text())[0]) > 4000
    assert ask("http", "192.0.2.1") == 308
    claimed = "192.0.2.9, 192.0.2.1"
    assert [ask("https", client) for client in ("192.0.2.1", "192.0.2.2", claimed)] == [PASSED, PASSED, 429]
