import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from uuid import UUID

from django.conf import settings

from dstackd.core import private_files
from fleets.link.bundle import agent_bundle
from fleets.link.channel import HostError


class LocalChannel:
    """The same agent as on any host, as a child process."""

    def __init__(self, instance_id: UUID) -> None:
        folder = settings.DATA_DIR / "agent"
        command = [sys.executable, "-I", "-S", str(_install_agent(folder)), str(folder / str(instance_id))]
        self._socket, theirs = socket.socketpair()
        with theirs:
            # A session of its own keeps a Ctrl-C from it. PATH is for finding the GPUs' tools.
            self._agent = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                env={"PATH": os.environ.get("PATH", os.defpath)},
                cwd="/",
                start_new_session=True,
            )

    def receive(self) -> bytes:
        with suppress(ConnectionResetError):
            if data := self._socket.recv(1024 * 1024):
                return data
        self._socket.close()
        raise HostError(f"The agent ended with status {self._agent.wait()}. The server's log may say why.")

    def send(self, data: bytes) -> None:
        self._socket.sendall(data)

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


def _install_agent(folder: Path) -> Path:
    bundle = agent_bundle()
    path = folder / bundle.name
    if not path.exists():
        private_files.replace(path, bundle.content)
        for older in set(folder.glob("*.pyz")) - {path}:
            older.unlink(missing_ok=True)
    return path
