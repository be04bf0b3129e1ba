"""A keeper's tunnels, with the keys that the server grants, to a real sshd."""

import asyncio
import os
from types import SimpleNamespace
from uuid import uuid4

import psutil

from dstackd.core.ssh_keys import generate_key_pair
from fleets.gateways.grants import grant, revoke
from fleets.gateways.keeper.folder import Folder
from fleets.gateways.keeper.keeper import Keeper
from fleets.gateways.keeper.nginx_config import Ports
from fleets.ssh.hosts import Login, Route
from fleets.ssh.keys import read_private_key
from tests.fleets.gateways.test_keeper import SITE, plan, request
from tests.hosts.marks import needs_namespace
from tests.support.waiting import freeze

pytestmark = needs_namespace


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.02)


def test_a_silent_tunnel_comes_last_and_a_revoked_one_ends_alone(lab, tmp_path, monkeypatch):
    host, folder = lab.host(), Folder(tmp_path)
    folder.create()
    monkeypatch.chdir(tmp_path)
    own_key = read_private_key(host.key.path.read_text())
    login = Login(hostname=host.address, port=host.port, user=host.user, key=own_key)
    instance = SimpleNamespace(is_cloud=False, fallback_route=None, route=Route(host=login), host_keys={})
    ids, replicas = [uuid4(), uuid4()], []
    for replica_id in ids:  # The host's sshd plays the service.
        key = generate_key_pair("test").private
        hops = grant(instance, replica_id, key, host.port)
        replicas.append({"id": replica_id.hex, "hops": hops, "port": host.port, "key": key})

    async def check():
        keeper = Keeper(folder, Ports())
        keeper.obey(plan(wake_seconds=30, sites=[SITE | {"replicas": replicas, "can_wake": False}]))
        pool = keeper.traffic.pools["1"]
        first, second = (pool.tunnels[replica_id.hex] for replica_id in ids)

        async def ask():
            async with request(keeper) as reader:
                assert await reader.readexactly(4) == b"SSH-"

        await ask()  # It waits for the first connection.
        await until(lambda: first.is_serving and second.is_serving)
        ours = (it for it in psutil.process_iter(["ppid", "cmdline"]) if it.info["ppid"] == os.getpid())
        (ssh,) = (it for it in ours if ids[0].hex in str(it.info["cmdline"]))
        freeze(ssh.pid)
        try:
            second.in_flight += 5
            await ask()
            await until(lambda: not second.is_silent)  # On a busy machine it may have been late too.
            assert (first.is_silent, pool.least_busy(besides=())) == (True, second)
        finally:
            ssh.resume()
        await until(lambda: not first.is_silent)

        line = await first.open()
        await asyncio.to_thread(revoke, instance, ids[0])
        await until(lambda: not first.is_serving)
        line.close()
        assert (second.is_serving, second.problem) == (True, "")
        await ask()

    asyncio.run(check())
