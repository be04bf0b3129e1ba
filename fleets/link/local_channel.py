import asyncio
import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from uuid import UUID

from django.conf import settings

from dstackd.core import private_files
from fleets.link.bundle import agent_bundle
from fleets.link.channel import HostError

# For finding the GPUs' tools and the container engine. Nothing else of the server's reaches the agent.
_PASSED_ON = ("PATH", "DOCKER_HOST")
_READ_BYTES = 1024 * 1024


class LocalChannel:
    """The same agent as on any host, as a child process."""

    step = "Starting the agent"
    host_keys: dict[str, str] = {}

    def __init__(self, instance_id: UUID) -> None:
        self._instance_id = instance_id
        self._writer: asyncio.StreamWriter | None = None

    async def open(self) -> None:
        folder = settings.DATA_DIR / "agent"
        paths = _install_agent(folder), folder / str(self._instance_id)
        own_end, agents_end = socket.socketpair()
        with agents_end:
            self._reader, self._writer = await asyncio.open_connection(sock=own_end, limit=_READ_BYTES)
            self._agent = subprocess.Popen(
                [sys.executable, "-I", "-S", *paths],
                stdin=agents_end.fileno(),
                stdout=agents_end.fileno(),
                env={name: os.environ[name] for name in _PASSED_ON if name in os.environ},
                cwd="/",
                start_new_session=True,  # Keeps a Ctrl-C from it.
            )
        threading.Thread(target=self._agent.wait, name="agent", daemon=True).start()  # It reaps it.

    async def receive(self) -> bytes:
        with suppress(ConnectionError):
            if data := await self._reader.read(_READ_BYTES):
                return data
        while self._agent.returncode is None:
            await asyncio.sleep(0.01)
        raise HostError(f"It ended with status {self._agent.returncode}. The server's log may say why.")

    async def send(self, data: bytes) -> None:
        assert self._writer is not None
        self._writer.write(data)
        await self._writer.drain()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.transport.abort()


def _install_agent(folder: Path) -> Path:
    bundle = agent_bundle()
    path = folder / bundle.name
    if not path.exists():
        private_files.replace(path, bundle.content)
        for older in set(folder.glob("*.pyz")) - {path}:
            older.unlink(missing_ok=True)
    return path
