"""The keeper, with the test for nginx and for the server."""

import asyncio
import base64
import json
import socket
from contextlib import asynccontextmanager

import pytest

from dstackd.core.models import Token
from fleets.gateways.keeper.credentials import HINT_LENGTH
from fleets.gateways.keeper.folder import Folder
from fleets.gateways.keeper.keeper import Keeper
from fleets.gateways.keeper.nginx_config import Ports
from fleets.gateways.keeper.tunnels import Line

SITE = {
    "id": "1",
    "name": "web",
    "domain": "gw.test",
    "https": False,
    "limits": [],
    "model": None,
    "replicas": [],
    "can_wake": True,
    "why_unready": "",
}


def plan(generation=1, *, wake_seconds=0, sites=(SITE,), auth=False):
    usual = {"project": "main", "acme": None, "is_balanced": False, "token_digests": [], "token_hints": []}
    planned = [site | {"auth": auth} for site in sites]
    return usual | {"generation": generation, "wake_seconds": wake_seconds, "sites": planned}


@pytest.fixture
def folder(tmp_path):
    folder = Folder(tmp_path)
    folder.create()
    return folder


@asynccontextmanager
async def request(keeper, text="POST / HTTP/1.1\r\nX-Dstackd-Site: 1\r\nContent-Length: 4\r\n\r\nbody"):
    near, far = socket.socketpair()
    serving = asyncio.create_task(keeper.traffic.serve(*await asyncio.open_unix_connection(sock=far)))
    reader, writer = await asyncio.open_unix_connection(sock=near)
    writer.write(text.encode())
    async with asyncio.timeout(30):
        yield reader
        writer.close()
        await serving


def test_a_late_plan_changes_nothing_even_after_a_restart(folder):
    Keeper(folder, Ports()).obey(plan(5))
    keeper = Keeper(folder, Ports())
    keeper.resume()

    report = keeper.obey(plan(4, sites=()))

    assert (report["generation"], list(report["sites"])) == (5, ["1"])


def test_a_plan_that_is_lost_or_spoiled_is_stored_again(folder):
    folder.plan.write_text('{"generation": 9')
    keeper = Keeper(folder, Ports())
    keeper.resume()
    keeper.obey(plan(1))
    folder.plan.unlink()
    keeper.obey(plan(2))

    assert json.loads(folder.plan.read_text()) == plan(2)


@pytest.mark.parametrize(
    ("auth", "status", "words", "counted"),
    [(False, b"503", b"passed its probes", 1), (True, b"401", b"token", 0)],
)
def test_only_admitted_requests_are_counted_and_each_once(folder, auth, status, words, counted):
    keeper = Keeper(folder, Ports())
    keeper.obey(plan(auth=auth))

    async def ask():
        async with request(keeper) as reader:
            return await reader.read()

    answer = asyncio.run(ask())
    assert (answer.split()[1], words in answer) == (status, True)
    assert [keeper.obey(plan(auth=auth))["sites"]["1"]["requests"] for _ in range(2)] == [counted, 0]


def test_a_client_that_has_left_no_longer_wakes_its_service(folder):
    keeper = Keeper(folder, Ports())

    def is_awaited():
        return keeper.obey(plan(wake_seconds=3600))["sites"]["1"]["is_awaited"]

    async def ask_and_leave():
        async with request(keeper):
            while not is_awaited():
                await asyncio.sleep(0)

    assert not is_awaited()
    asyncio.run(ask_and_leave())
    assert not is_awaited()


def test_a_request_waits_only_if_its_service_can_wake_and_there_is_room(folder, monkeypatch):
    monkeypatch.setattr("fleets.gateways.keeper.traffic.MAX_WAITING", 1)
    keeper = Keeper(folder, Ports())
    keeper.obey(plan(wake_seconds=3600))

    async def ask_twice():
        async with request(keeper) as first, request(keeper) as second:
            assert b"requests wait for service 'web' already" in await second.read()
            keeper.obey(
                plan(wake_seconds=3600, sites=[SITE | {"can_wake": False, "why_unready": "It halted."}])
            )
            assert b"no ready replica. It halted." in await first.read()

    asyncio.run(ask_twice())


class Echo:
    """In a tunnel's place. It answers with the request, or hangs up."""

    is_serving, is_silent, problem, in_flight, opened = True, False, "", 0, 0

    def __init__(self, _folder, replica):
        self.hangs_up = replica["id"].startswith("rude")

    async def open(self, _seconds):
        self.opened += 1
        self.reader = asyncio.StreamReader()
        return Line(self.reader, self, lambda: None)

    def write(self, data):
        self.reader.feed_data(b"" if self.hangs_up else data)
        self.reader.feed_eof()


def with_replicas(*ids, **fields):
    return SITE | {"replicas": [{"id": replica_id} for replica_id in ids]} | fields


@pytest.fixture
def keeper(folder, monkeypatch):
    monkeypatch.setattr("fleets.gateways.keeper.pools.Tunnel", Echo)
    return Keeper(folder, Ports())


def get(keeper, *headers):
    async def ask():
        async with request(
            keeper, "\r\n".join(["GET / HTTP/1.1", "X-Dstackd-Site: 1", *headers, "\r\n"])
        ) as it:
            return (await it.read()).decode()

    return asyncio.run(ask())


def test_a_service_gets_no_token_no_claim_of_origin_and_no_key_twice(keeper):
    site = with_replicas("a", limits=[{"header": "X-Key"}])
    keeper.obey(plan(sites=[site]) | {"token_hints": [Token.digest_of("secret")[:HINT_LENGTH]]})

    basic = f"Basic {base64.b64encode(b'me:secret').decode()}"
    tokens = [f"Authorization: {value}" for value in ("Bearer secret", "Token secret", "secret", basic)]
    for dropped in (*tokens, "X_Forwarded_For: a", "X_Real_IP: a", "X-Forwarded-Port: 1"):
        assert get(keeper, dropped) == "GET / HTTP/1.1\r\n\r\n"
    for kept in ("Authorization: Basic YTpi", "Authorization: Basic a", "X-Forwarded-For: a", "X-Key: a"):
        assert kept in get(keeper, kept)
    assert get(keeper, "X_Key: a", "x-key: b").startswith("HTTP/1.1 400")


def test_a_request_goes_to_the_least_busy_and_to_three_at_most(keeper):
    keeper.obey(plan(sites=[with_replicas(*(f"rude{number}" for number in range(4)))]))
    tunnels = list(keeper.traffic.pools["1"].tunnels.values())
    tunnels[1].in_flight = 1

    assert [get(keeper).split()[1] for _ in range(2)] == ["502", "502"]
    assert [tunnel.opened for tunnel in tunnels] == [2, 0, 2, 2]


def test_a_model_is_the_latest_ready_service_of_its_name(keeper):
    model = {"name": "m", "prefix": "/v1"}
    replicas = {1: [], 2: ["a"], 3: ["b"], 4: []}
    sites = [with_replicas(*ids, id=str(at), model=model | {"created": at}) for at, ids in replicas.items()]
    expiries = {Token.digest_of("secret"): 2.0**40, Token.digest_of("expired"): 1.0}
    keeper.obey(plan(sites=sites) | {"token_digests": list(expiries), "token_expiries": expiries})

    async def ask(token):
        head = "GET /models HTTP/1.1\r\nX-Dstackd-Site: models\r\nHost: gateway.gw.test"
        async with request(keeper, f"{head}\r\nAuthorization: {token}\r\n\r\n") as reader:
            return await reader.read()

    assert b'"created": 3' in asyncio.run(ask("bearer  secret"))
    assert b" 403 " in asyncio.run(ask("Bearer secret\x1f"))
    assert b" 403 " in asyncio.run(ask("Bearer expired"))


def test_a_tunnel_is_told_of_a_new_way_to_its_replica(keeper):
    for hops in (["old"], ["new"]):
        keeper.obey(plan(sites=[SITE | {"replicas": [{"id": "a", "hops": hops}]}]))
    assert keeper.traffic.pools["1"].tunnels["a"].replica["hops"] == ["new"]
