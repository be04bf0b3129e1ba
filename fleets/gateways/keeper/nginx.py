"""The gateway's own nginx. It outlives the keeper."""

import asyncio
import hashlib
import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from .folder import Folder, write_whole
from .nginx_config import Ports, Server, render, render_server
from .programs import Failure, ProgramFailed, run

LOAD_SECONDS = 10


class Nginx:
    def __init__(self, folder: Folder, ports: Ports) -> None:
        self._folder, self._ports = folder, ports
        self._file = folder.nginx / "nginx.conf"
        self._asked: object = None
        self._mark = ""
        self._rejected: dict[str, str] = {}

    async def serve(self, servers: Sequence[Server], *, is_balanced: bool) -> dict[str, str]:
        """Return once it does, with why it leaves out those hosts that it does. Raises `Failure`."""
        blocks, unfit = {}, {}
        for server in servers:
            try:
                blocks[server.host] = render_server(
                    self._folder, self._ports, server, is_balanced=is_balanced
                )
            except Failure as error:
                unfit[server.host] = str(error)
        if (blocks, is_balanced) != self._asked or not await self._has_loaded():
            self._asked, self._rejected = None, await self._sift(blocks, is_balanced)
            kept = {host: block for host, block in blocks.items() if host not in self._rejected}
            self._mark = self._write(self._file, kept, is_balanced)
            await self._load()
            self._asked = (blocks, is_balanced)
        return unfit | self._rejected

    async def _sift(self, blocks: Mapping[str, str], is_balanced: bool) -> dict[str, str]:
        """Halve them until those that nginx refuses are alone."""
        draft = self._file.with_name(f"draft-{os.getpid()}.conf")
        self._write(draft, blocks, is_balanced)
        try:
            await run("nginx", "-e", "stderr", "-q", "-t", "-c", str(draft))
        except ProgramFailed as error:
            if not blocks:
                raise
            if len(blocks) == 1:
                return await self._sift({}, is_balanced) | dict.fromkeys(blocks, str(error))
            halves = [dict(list(blocks.items())[start::2]) for start in (0, 1)]
            return await self._sift(halves[0], is_balanced) | await self._sift(halves[1], is_balanced)
        finally:
            draft.unlink(missing_ok=True)
        return {}

    def _write(self, path: Path, blocks: Mapping[str, str], is_balanced: bool) -> str:
        def text(mark: str) -> str:
            return render(self._folder, self._ports, blocks.values(), mark, is_balanced=is_balanced)

        mark = hashlib.sha256(text("").encode()).hexdigest()
        write_whole(path, text(mark))
        return mark

    async def _load(self) -> None:
        if await self._has_loaded():
            return
        if masters := self._processes(b"nginx: master process", str(self._file).encode()):
            os.kill(masters[0], signal.SIGHUP)
        else:
            for orphan in self._processes(b"nginx: worker process", b""):  # They hold the ports.
                os.kill(orphan, signal.SIGTERM)
            await run("nginx", "-e", str(self._folder.nginx / "error.log"), "-c", str(self._file))
        with suppress(TimeoutError):
            async with asyncio.timeout(LOAD_SECONDS):
                while not await self._has_loaded():
                    await asyncio.sleep(0.05)
                return
        raise Failure(f"nginx did not take up its configuration. See {self._folder.nginx}/error.log.")

    def _processes(self, title: bytes, ending: bytes) -> list[int]:
        """Not by the pid file, which may be lost, or be from before a reboot."""
        found = []
        for path in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                line = (path / "cmdline").read_bytes().rstrip(b"\0 ")
                if line.startswith(title) and line.endswith(ending) and self._is_ours(path):
                    found.append(int(path.name))
        return found

    def _is_ours(self, process: Path) -> bool:
        return str((process / "cwd").readlink()).removesuffix(" (deleted)") == str(self._folder.path)

    async def _has_loaded(self) -> bool:
        with suppress(OSError):
            async with asyncio.timeout(LOAD_SECONDS):
                reader, writer = await asyncio.open_connection("127.0.0.1", self._ports.http_number)
                try:
                    writer.write(b"GET /dstackd-configuration HTTP/1.0\r\n\r\n")
                    return (await reader.read()).endswith(self._mark.encode())
                finally:
                    writer.close()
        return False
