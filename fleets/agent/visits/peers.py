"""SSH between the nodes of a task, which needs no sshd in the image and no key in the host's account.

The supervisor listens on the host. For each connection it runs the host's own sshd, as itself, with a
configuration that knows one key and sends every session through the job's door. In the job, `ssh`, `scp` and
`sftp` are scripts that add the port, the user and the key for the other nodes.
"""

from __future__ import annotations

import os
import pwd
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Container

from ..detach import run_detached
from ..folder import WorkloadFolder
from ..protocol import Peers
from ..runtime import StartFailed

_RELAY = "import sys; sys.path.insert(0, sys.argv[1]); from agent.visits.relay import main; "
_RELAY += "sys.exit(main(*sys.argv[2:]))"
_WRAPPER = """#!/bin/sh
peers={peers}
IFS=:
for folder in $PATH; do
    program=$folder/{name}
    if [ -x "$program" ] && ! [ "$program" -ef "$0" ]; then
        {run}
    fi
done
echo "{name}: not installed in this job. Its Debian package is openssh-client." >&2
exit 127
"""
# ssh refuses a key that others can read, but only the caller's own. A container's user may be anyone.
# A node's sshd admits only its own account, whereas tools such as pdsh name the job's user.
_RUN_SSH = """config=$peers/shared-key.config
        [ -O "$peers/key" ] && config=$peers/key.config
        case $("$program" -F "$config" -G "$@" 2>/dev/null </dev/null) in {users} esac
        exec "$program" -F "$config" "$@"
"""
_RUN_THROUGH_SSH = 'exec "$program" -S "$peers/bin/ssh" "$@"'


class PeerPort:
    def __init__(self, peers: Peers, folder: WorkloadFolder, door_address: str) -> None:
        sshd = shutil.which("sshd", path="/usr/sbin:/usr/local/sbin:/sbin:/usr/bin") or shutil.which("sshd")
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
        self._gone_fd, _ = os.pipe()  # Its other end stays open for as long as the supervisor lives.

    def admit(self, ready: Container[int]) -> None:
        if self.listener.fileno() in ready:
            with suppress(OSError), self.listener.accept()[0] as connection:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                run_detached(lambda: self._serve(connection), keep_fds=[connection.fileno(), self._gone_fd])

    def _serve(self, connection: socket.socket) -> None:
        signal.set_wakeup_fd(-1)  # The supervisor's.
        fd = connection.fileno()
        sshd = subprocess.Popen(self._command, stdin=fd, stdout=fd, env={})
        threading.Thread(target=self._cut_once_gone, args=[connection], daemon=True).start()
        sshd.wait()

    def _cut_once_gone(self, connection: socket.socket) -> None:
        """Nothing else ends the sshd of a container's job while the other node keeps the connection."""
        os.read(self._gone_fd, 1)
        connection.shutdown(socket.SHUT_RDWR)


def install_clients(peers: Peers, folder: WorkloadFolder, seen_as: PurePath) -> PurePath:
    """`seen_as` is where the job finds `folder.files`. Return what is to lead its `PATH`."""
    here, there = folder.files / "peers", seen_as / "peers"
    (here / "bin").mkdir(parents=True)
    addresses = ",".join(f"[{node['address']}]:{peers['port']}" for node in peers["nodes"])
    _write(here / "known_hosts", f"{addresses} {peers['public_key']}\n", 0o644)
    for name, mode in (("key", 0o600), ("shared-key", 0o644)):
        _write(here / name, peers["private_key"], mode)
        _write(here / f"{name}.config", _client_config(peers, there / name, there / "known_hosts"), 0o644)
    runs = {"ssh": _run_ssh(peers), "scp": _RUN_THROUGH_SSH, "sftp": _RUN_THROUGH_SSH}
    for name, run in runs.items():
        _write(here / "bin" / name, _WRAPPER.format(peers=shlex.quote(str(there)), name=name, run=run), 0o755)
    return there / "bin"


def _run_ssh(peers: Peers) -> str:
    """`ssh -G` prints the options in effect, and so tells which node is meant."""
    users = ""
    for node in peers["nodes"]:
        line = shlex.quote(f"\nhostname {node['address']}\nport {peers['port']}\n")
        users += f'*{line}*) set -- -l {shlex.quote(node["user"])} "$@" ;; '
    return _RUN_SSH.format(users=users)


def _client_config(peers: Peers, key: PurePath, known_hosts: PurePath) -> str:
    """The first value of an option stands, so the user's own files change nothing for the nodes."""
    return f"""Host {" ".join(node["address"] for node in peers["nodes"])}
  HostName %h
  Port {peers["port"]}
  ProxyCommand none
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
    here.mkdir(exist_ok=True)
    shutil.copyfile(sys.argv[0], here / "agent.pyz")  # An upgrade removes the agent's own.
    relay = [sys.executable, "-I", "-S", "-c", _RELAY, str(here / "agent.pyz"), door_address, *peers["shell"]]
    if libraries := os.environ.get("LD_LIBRARY_PATH"):  # A Python that a profile loads may need it.
        relay = ["/usr/bin/env", f"LD_LIBRARY_PATH={libraries}", *relay]
    _write(here / "relay", f"exec {shlex.join(relay)}\n", 0o600)
    _write(here / "key", peers["private_key"], 0o600)
    _write(here / "authorized_keys", f"restrict,pty {peers['public_key']}\n", 0o600)
    # Without PAM, sshd turns away an account whose password is locked. Only root can see that, or use PAM.
    # The account's shell runs the forced command. `SetEnv` keeps it from its profile, which may print.
    config = f"""HostKey {_word(here / "key")}
AuthorizedKeysFile {_path(here / "authorized_keys")}
AuthenticationMethods publickey
PermitRootLogin yes
UsePAM {"yes" if _is_shadowed_root(peers) else "no"}
StrictModes no
LoginGraceTime 20
ClientAliveInterval 30
MaxSessions 1000
PrintMotd no
PrintLastLog no
SetEnv SHLVL=1 {_word(f"HOME={here}")}
Subsystem sftp {peers["sftp_command"]}
ForceCommand exec /bin/sh {shlex.quote(str(here / "relay"))}
"""
    _write(here / "config", config, 0o600)
    return here / "config"


def _is_shadowed_root(peers: Peers) -> bool:
    """A rented container's account is not, and PAM's usual modules fail there."""
    user = next(node["user"] for node in peers["nodes"] if node["address"] == peers["address"])
    return os.getuid() == 0 and any(it.pw_name == user and it.pw_passwd != "*" for it in pwd.getpwall())


def _path(path: PurePath) -> str:
    """For the options in which OpenSSH expands `%`."""
    return _word(path).replace("%", "%%")


def _word(text: object) -> str:
    return '"' + str(text).replace("\\", "\\\\").replace('"', '\\"') + '"'


def _write(path: Path, text: str, mode: int) -> None:
    path.write_text(text, encoding="utf-8")
    path.chmod(mode)
