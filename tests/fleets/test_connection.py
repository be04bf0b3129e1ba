import asyncio
import os
import socket
import subprocess
import sys
from contextlib import closing

import asyncssh
import pytest

from fleets.link.channel import HostError
from fleets.ssh.connection import SshConnection, as_host_error
from fleets.ssh.hosts import Login, Route
from fleets.ssh.keys import read_private_key
from tests.support.clients import REPOSITORY
from tests.support.keys import Key


def sign_in(key, addresses, monkeypatch):
    """To a name with these addresses. Only 127.0.0.1 listens."""

    async def attempt():
        host_key = asyncssh.generate_private_key("ssh-ed25519")
        keys = {"server_host_keys": [host_key], "authorized_client_keys": f"{key.path}.pub"}
        async with asyncssh.listen("127.0.0.1", 0, gss_host=None, **keys) as server:
            found = [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (it, server.get_port())) for it in addresses]
            monkeypatch.setattr(socket, "getaddrinfo", lambda *_: found)
            login = Login(hostname="gpu.test", port=22, user="lab", key=read_private_key(key.private))
            with closing(SshConnection(Route(host=login), {})) as connection, as_host_error():
                await connection.open()
                return connection.host_keys["host"], f"ssh-ed25519 {host_key.get_fingerprint()}"

    return asyncio.run(attempt())


def test_each_address_of_a_name_is_tried(tmp_path, monkeypatch):
    pinned, shown = sign_in(Key(tmp_path / "key"), ["127.0.0.2", "127.0.0.1"], monkeypatch)
    assert pinned == shown


def test_a_refusal_at_every_address_is_said_plainly(tmp_path, monkeypatch):
    with pytest.raises(HostError, match=r"^Connection refused\.$"):
        sign_in(Key(tmp_path / "key"), ["127.0.0.2", "127.0.0.3"], monkeypatch)


def test_an_account_without_a_name_or_a_home_can_use_ssh():
    script = (
        "import pwd; pwd.getpwuid = {}.__getitem__; import asyncssh, fleets.ssh.connection;"
        "asyncssh.SSHClientConnectionOptions(config=None, gss_host=None)"
    )
    subprocess.run(
        [sys.executable, "-c", script], env={"PATH": os.environ["PATH"]}, cwd=REPOSITORY, check=True
    )
