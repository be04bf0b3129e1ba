import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace
from uuid import uuid4

import asyncssh
import pytest

from fleets.models import Instance
from fleets.ssh.forwarding import HostConnections


class Forwarding(asyncssh.SSHServer):
    def begin_auth(self, username):
        return False

    def connection_requested(self, dest_host, dest_port, orig_host, orig_port):
        return dest_port == 80 and (lambda reader, writer: writer.write(b"hello\n"))


@asynccontextmanager
async def reachable(*, by_jump=False):
    """Connections that know the way to a server, and its id."""
    key = asyncssh.generate_private_key("ssh-ed25519")
    async with await asyncssh.create_server(Forwarding, "127.0.0.1", 0, server_host_keys=[key]) as server:
        own = SimpleNamespace(openssh=key.export_private_key())
        login = SimpleNamespace(hostname="127.0.0.1", port=server.get_port(), user="ann", key=own)
        pins = dict.fromkeys(("host", "jump"), f"ssh-ed25519 {key.get_fingerprint()}")
        route = SimpleNamespace(host=login, jump=login if by_jump else None)
        host = SimpleNamespace(id=uuid4(), route=route, encrypted_route="sealed", host_keys=pins)
        hosts = HostConnections()
        hosts.learn(host)
        yield hosts, host.id


def end_with_next_packet(connection):
    receive = connection.data_received

    def end_and_receive(data):
        connection.abort()
        receive(data)

    connection.data_received = end_and_receive


def test_a_jump_host_that_ends_as_it_grants_the_way_fails_as_any_other_does(monkeypatch):
    create = asyncssh.SSHClientConnection.create_connection

    def create_and_end(connection, factory, *_, **__):
        end_with_next_packet(connection)
        return create(connection, factory, "127.0.0.1", 80)

    monkeypatch.setattr(asyncssh.SSHClientConnection, "create_connection", create_and_end)

    async def scenario():
        async with reachable(by_jump=True) as (hosts, host_id):
            with pytest.raises(asyncssh.ChannelOpenError, match="SSH connection closed"):
                await hosts.open(host_id, None)

    asyncio.run(scenario())


def test_a_connection_that_ends_as_a_channel_is_granted_fails_as_any_other_does():
    def opener(connection):
        end_with_next_packet(connection)
        return connection.open_connection("127.0.0.1", 80)

    async def scenario():
        async with reachable() as (hosts, host_id):
            with pytest.raises(asyncssh.ChannelOpenError, match="SSH connection closed"):
                await hosts.open(host_id, opener)

    asyncio.run(scenario())


@pytest.mark.parametrize("turns", range(4))
def test_a_lost_connection_is_made_again_however_lately_it_was_lost_and_a_refusal_keeps_it(turns):
    async def scenario():
        async with reachable() as (hosts, host_id):
            used = []

            async def greeting(port=80):
                def opener(connection):
                    used.append(connection)
                    return connection.open_connection("127.0.0.1", port)

                reader, _ = await hosts.open(host_id, opener)
                return await reader.readline()

            await greeting()
            used[0].abort()
            for _ in range(turns):
                await asyncio.sleep(0)
            assert await greeting() == b"hello\n"

            with pytest.raises(asyncssh.ChannelOpenError):
                await greeting(81)
            assert await greeting() == b"hello\n"
            assert len(set(used)) == 2
            used[-1].abort()

    asyncio.run(scenario())


BEHIND_A_JUMP = {"id": uuid4(), "encrypted_route": "sealed", "route": SimpleNamespace(jump="new")}
WITHOUT_A_WAY = {
    "it is being terminated": Instance(),
    "its jump host is new": SimpleNamespace(**BEHIND_A_JUMP, host_keys={"host": "ssh-ed25519 SHA256:a"}),
}


@pytest.mark.parametrize(("why", "host"), WITHOUT_A_WAY.items(), ids=WITHOUT_A_WAY.keys())
def test_a_host_without_a_way_to_it_fails_as_any_connection_does(why, host):
    hosts = HostConnections()
    hosts.learn(host)
    with pytest.raises(ConnectionError, match=why):
        asyncio.run(hosts.open(host.id, None))
