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

# For finding the GPUs' tools and the container engine. Nothing else of the server's reaches the agent.
_PASSED_ON = ("PATH", "DOCKER_HOST")


class LocalChannel:
    """The same agent as on any host, as a child process."""

    step = "Starting the agent"
    host_keys: dict[str, str] = {}

    def __init__(self, instance_id: UUID) -> None:
        self._instance_id = instance_id
        self._socket, self._agents_end = socket.socketpair()

    def open(self) -> None:
        folder = settings.DATA_DIR / "agent"
        with self._agents_end:
            self._agent = subprocess.Popen(
                [
                    sys.executable,
                    "-I",
                    "-S",
                    str(_install_agent(folder)),
                    str(folder / str(self._instance_id)),
                ],
                stdin=self._agents_end.fileno(),
                stdout=self._agents_end.fileno(),
                env={name: os.environ[name] for name in _PASSED_ON if name in os.environ},
                cwd="/",
                start_new_session=True,  # Keeps a Ctrl-C from it.
            )

    def receive(self) -> bytes:
        with suppress(ConnectionResetError):
            if data := self._socket.recv(1024 * 1024):
                return data
        raise HostError(f"It ended with status {self._agent.wait()}. The server's log may say why.")

    def send(self, data: bytes) -> None:
        self._socket.sendall(data)

    def abort(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()


def _install_agent(folder: Path) -> Path:
    bundle = agent_bundle()
    path = folder / bundle.name
    if not path.exists():
        private_files.replace(path, bundle.content)
        for older in set(folder.glob("*.pyz")) - {path}:
            older.unlink(missing_ok=True)
    return path
