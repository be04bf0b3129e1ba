"""The keeper, with the test for nginx and for the server."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager

import pytest

from fleets.gateways.keeper.folder import Folder
from fleets.gateways.keeper.keeper import Keeper
from fleets.gateways.keeper.nginx_config import Ports

SITE = {
    "id": "1",
    "name": "web",
    "domain": "gw.test",
    "https": False,
    "limits": [],
    "model": None,
    "replicas": [],
}


def plan(generation=1, *, wake_seconds=0, sites=(SITE,), auth=False):
    usual = {"project": "main", "acme": None, "is_balanced": False, "token_digests": []}
    planned = [site | {"auth": auth} for site in sites]
    return usual | {"generation": generation, "wake_seconds": wake_seconds, "sites": planned}


@pytest.fixture
def folder(tmp_path):
    folder = Folder(tmp_path)
    folder.create()
    return folder


@asynccontextmanager
async def request(keeper):
    near, far = socket.socketpair()
    serving = asyncio.create_task(keeper.traffic.serve(*await asyncio.open_unix_connection(sock=far)))
    reader, writer = await asyncio.open_unix_connection(sock=near)
    writer.write(b"POST / HTTP/1.1\r\nX-Dstackd-Site: 1\r\nContent-Length: 4\r\n\r\nbody")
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
