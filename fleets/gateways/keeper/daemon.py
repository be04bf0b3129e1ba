"""The keeper's process. A new one takes over by putting its sockets in place of the old one's."""

import asyncio
import fcntl
import json
import os
import socket
from contextlib import suppress
from pathlib import Path

from .folder import Folder
from .keeper import Keeper
from .nginx_config import MAX_HEAD_BYTES, Ports
from .protocol import MAX_LINE_BYTES

BACKLOG = 4096
LAST_REQUESTS_SECONDS = 3600


async def serve(folder: Folder, ports: Ports, version: str) -> None:
    """Return once its sockets or folders are replaced or lost, and its last request has ended."""
    folder.create()
    os.chdir(folder.path)
    keeper = Keeper(folder, ports)
    keeper.resume()
    attendants: set[asyncio.StreamWriter] = set()

    async def attend(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        attendants.add(writer)
        try:
            with suppress(OSError):
                writer.write(f"{version}\n".encode())
                while (line := await reader.readline()).endswith(b"\n"):
                    writer.write(json.dumps(keeper.obey(json.loads(line))).encode() + b"\n")
        finally:
            attendants.discard(writer)
            writer.close()

    with (folder.path / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        traffic, control = _listen(folder.traffic), _listen(folder.control)
        own = _identify(folder)
    await asyncio.start_unix_server(keeper.traffic.serve, sock=traffic, backlog=BACKLOG, limit=MAX_HEAD_BYTES)
    await asyncio.start_unix_server(attend, sock=control, limit=MAX_LINE_BYTES)
    converging = asyncio.create_task(keeper.converge())
    while _identify(folder) == own:
        if (await asyncio.wait([converging], timeout=0.5))[0]:
            converging.result()
    converging.cancel()
    for writer in attendants:
        writer.close()
    with suppress(TimeoutError):
        async with asyncio.timeout(LAST_REQUESTS_SECONDS):
            while keeper.traffic.in_flight:
                await asyncio.sleep(0.5)


def _listen(path: Path) -> socket.socket:
    draft = path.with_suffix(".new")
    draft.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(draft))
    listener.listen(BACKLOG)
    draft.rename(path)
    return listener


def _identify(folder: Folder) -> list[int] | None:
    with suppress(OSError):
        return [path.stat().st_ino for path in (folder.traffic, folder.control, *folder.inner)]
    return None
