"""SSH between the nodes of a task, which needs no sshd in the image and no key in the host's account.

The supervisor listens on the host. For each connection it runs the host's own sshd, as itself, with a
configuration that knows one key and sends every session through the job's door. In the job, `ssh`, `scp` and
`sftp` are scripts that add the port, the user and the key for the other nodes.
"""

from __future__ import annotations

import os
import shlex
import shutil
import socket
import sys
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Container

from ..detach import run_detached
from ..folder import WorkloadFolder
from ..protocol import Peers
from ..runtime import StartFailed

_RELAY = "import sys; sys.path[0] = sys.argv[1]; from agent.visits.relay import main; "
_RELAY += "sys.exit(main(*sys.argv[2:]))"
# ssh refuses a key that others can read, but only the caller's own. A container's user may be anyone.
_WRAPPER = """#!/bin/sh
peers={peers}
config=$peers/shared-key.config
[ -O "$peers/key" ] && config=$peers/key.config
IFS=:
for folder in $PATH; do
    if [ -x "$folder/{name}" ] && ! [ "$folder/{name}" -ef "$0" ]; then
        exec "$folder/{name}" -F "$config" "$@"
    fi
done
echo "{name}: not installed in this job. Its Debian package is openssh-client." >&2
exit 127
"""


class PeerPort:
    def __init__(self, peers: Peers, folder: WorkloadFolder, door_address: str) -> None:
        sshd = shutil.which("sshd", path="/usr/sbin:/usr/local/sbin:/sbin:/usr/bin")
        if sshd is None:
            raise StartFailed("The host has no OpenSSH `sshd`, which SSH between the nodes needs.")
        self._command = [sshd, "-i", "-f", str(_write_server_files(peers, folder, door_address))]
        address, port = peers["address"], peers["port"]
        try:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            self.listener = socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            cause = os.strerror(error.errno or 0).lower()
            message = f"Cannot listen on {address} port {port}, for SSH between the nodes: {cause}."
            raise StartFailed(message, "ports_taken") from None
        self.listener.setblocking(False)

    def admit(self, ready: Container[int]) -> None:
        if self.listener.fileno() in ready:
            with suppress(OSError), self.listener.accept()[0] as connection:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                run_detached(lambda: self._become_sshd(connection), keep_fds=[connection.fileno()])

    def _become_sshd(self, connection: socket.socket) -> None:
        for fd in (0, 1):
            os.dup2(connection.fileno(), fd)
        os.execve(self._command[0], self._command, {})


def install_clients(peers: Peers, folder: WorkloadFolder, seen_as: PurePath) -> PurePath:
    """`seen_as` is where the job finds `folder.files`. Return what is to lead its `PATH`."""
    here, there = folder.files / "peers", seen_as / "peers"
    (here / "bin").mkdir(parents=True)
    addresses = ",".join(f"[{node['address']}]:{peers['port']}" for node in peers["nodes"])
    _write(here / "known_hosts", f"{addresses} {peers['public_key']}\n", 0o644)
    for name, mode in (("key", 0o600), ("shared-key", 0o644)):
        _write(here / name, peers["private_key"], mode)
        _write(here / f"{name}.config", _client_config(peers, there / name, there / "known_hosts"), 0o644)
    for name in ("ssh", "scp", "sftp"):
        _write(here / "bin" / name, _WRAPPER.format(peers=shlex.quote(str(there)), name=name), 0o755)
    return there / "bin"


def _client_config(peers: Peers, key: PurePath, known_hosts: PurePath) -> str:
    users = "".join(f"Host {node['address']}\n  User {_word(node['user'])}\n" for node in peers["nodes"])
    return f"""{users}Host {" ".join(node["address"] for node in peers["nodes"])}
  Port {peers["port"]}
  IdentityFile {_path(key)}
  IdentitiesOnly yes
  UserKnownHostsFile {_path(known_hosts)}
  UpdateHostKeys no
  ConnectionAttempts 60
Match all
Include ~/.ssh/config /etc/ssh/ssh_config
"""


def _write_server_files(peers: Peers, folder: WorkloadFolder, door_address: str) -> Path:
    here = folder.path / "sshd"
    here.mkdir()
    shutil.copyfile(sys.argv[0], here / "agent.pyz")  # An upgrade removes the agent's own.
    relay = [sys.executable, "-I", "-S", "-c", _RELAY, str(here / "agent.pyz"), door_address, *peers["shell"]]
    _write(here / "relay", f"exec {shlex.join(relay)}\n", 0o600)
    _write(here / "key", peers["private_key"], 0o600)
    _write(here / "authorized_keys", f"restrict,pty {peers['public_key']}\n", 0o600)
    config = f"""HostKey {_word(here / "key")}
AuthorizedKeysFile {_path(here / "authorized_keys")}
AuthenticationMethods publickey
PermitRootLogin yes
UsePAM {"yes" if os.getuid() == 0 else "no"}
StrictModes no
LoginGraceTime 20
ClientAliveInterval 30
MaxSessions 1000
PrintMotd no
PrintLastLog no
Subsystem sftp {peers["sftp_command"]}
ForceCommand exec /bin/sh {shlex.quote(str(here / "relay"))}
"""
    _write(here / "config", config, 0o600)
    return here / "config"


def _path(path: PurePath) -> str:
    """For the options in which OpenSSH expands `%`."""
    return _word(path).replace("%", "%%")


def _word(text: object) -> str:
    return '"' + str(text).replace("\\", "\\\\").replace('"', '\\"') + '"'


def _write(path: Path, text: str, mode: int) -> None:
    path.write_text(text, encoding="utf-8")
    path.chmod(mode)
