"""Putting code into a container that has been created, and not yet started."""

from __future__ import annotations

import os
import stat
import tarfile
import time
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any, Iterator

from ..code.delivery import Layout
from ..polling import deadline_in
from ..protocol import Container
from ..runtime import StartFailed, quote
from .accounts import Owner
from .engine import Engine, EngineError, Reply

_ROOT = PurePosixPath("/")
_BLOCK_BYTES = 256 * 1024
_GO_FOLDER = 1 << 31
_GO_MODES = {1 << 22: stat.S_ISGID, 1 << 20: stat.S_ISVTX}


class ContainerDestination:
    def __init__(
        self, engine: Engine, container_path: str, container: Container, layout: Layout, owner: Owner
    ) -> None:
        self.layout = layout
        self._engine, self._container_path, self._owner = engine, container_path, owner
        self._has_mounts = bool(container["mounts"] or container.get("volumes"))

    def is_shared(self, path: PurePosixPath) -> bool:
        return self._has_mounts  # A link of the image may lead onto one from anywhere.

    def is_occupied(self, path: PurePosixPath) -> bool:
        with _explaining(path):
            real, found, missing = self._look_up(path)
            return not missing and not (found["mode"] & _GO_FOLDER and self._is_empty(real, seen_as=path))

    def put(self, source: Path, path: PurePosixPath) -> None:
        with _explaining(path):
            real, found, missing = self._look_up(path, follows_last_link=source.is_dir())
            # The engine would create them for root.
            headers = [self._folder_header(folder, 0o755) for folder in missing[:-1]]
            is_merge = not missing and source.is_dir()
            # A folder that holds something keeps its owner. An empty one is most likely the engine's work.
            if is_merge and (not found["mode"] & _GO_FOLDER or self._is_empty(real, seen_as=path)):
                extra = sum(bit for go_bit, bit in _GO_MODES.items() if found["mode"] & go_bit)
                headers.append(self._folder_header(real, found["mode"] & 0o777 | extra))
            pieces = chain(headers, self._pack(source, real, is_merge), [bytes(2 * tarfile.BLOCKSIZE)])
            # From the root, since the engine refuses a relative link that leaves the folder given here.
            query = {"path": "/", "noOverwriteDirNonDir": "true"}
            self._engine.upload(f"{self._container_path}/archive", query, pieces)

    def _look_up(
        self, path: PurePosixPath, *, follows_last_link: bool = True
    ) -> tuple[PurePosixPath, Any, list[PurePosixPath]]:
        """Return the path without links, the stat of its last part that exists, and the missing parts."""
        real, found = _ROOT, {"mode": _GO_FOLDER}
        missing: list[PurePosixPath] = []
        for depth, name in enumerate(path.parts[1:], 2):
            if not found["mode"] & _GO_FOLDER:
                raise EngineError(f"{quote(str(real))} is not a folder")
            real /= name
            answer = None if missing else self._engine.stat(self._container_path, str(real))
            if answer and answer["linkTarget"] and (follows_last_link or depth < len(path.parts)):
                real = _ROOT / answer["linkTarget"]
                answer = self._engine.stat(self._container_path, str(real))
            if answer:
                found = answer
            else:
                missing.append(real)
        return real, found, missing

    def _is_empty(self, real: PurePosixPath, *, seen_as: PurePosixPath) -> bool:
        """The engine lists no folder, but it packs one as it goes, and the first entries are enough."""
        if real == _ROOT:
            return False
        reply = self._engine.open("GET", f"{self._container_path}/archive", {"path": str(real)})
        body: Any = _Body(reply, self._engine.seconds)
        with closing(reply), tarfile.open(fileobj=body, mode="r|") as archive:
            for member in archive:
                parts = PurePosixPath(member.name).parts[1:]
                is_scaffolding = member.isdir() and self.layout.is_scaffolding(seen_as.joinpath(*parts))
                if parts and parts[0] != "lost+found" and not is_scaffolding:
                    return False
        return True

    def _pack(self, top: Path, path: PurePosixPath, is_merge: bool) -> Iterator[bytes]:
        pending = [(top, path)]
        while pending:
            source, path = pending.pop()
            found = source.lstat()
            member = self._member(path, stat.S_IMODE(found.st_mode), found.st_mtime)
            if stat.S_ISDIR(found.st_mode):
                member.type = tarfile.DIRTYPE
                pending += [(child, path / child.name) for child in source.iterdir()]
            elif stat.S_ISLNK(found.st_mode):
                member.type, member.linkname = tarfile.SYMTYPE, os.readlink(source)
            else:
                member.size = found.st_size
            if not (is_merge and source == top):
                yield member.tobuf(tarfile.GNU_FORMAT)
            if member.size:
                with source.open("rb") as file:
                    while block := file.read(_BLOCK_BYTES):
                        yield block + bytes(-len(block) % tarfile.BLOCKSIZE)

    def _folder_header(self, path: PurePosixPath, mode: int) -> bytes:
        member = self._member(path, mode, time.time())
        member.type = tarfile.DIRTYPE
        return member.tobuf(tarfile.GNU_FORMAT)

    def _member(self, path: PurePosixPath, mode: int, mtime: float) -> tarfile.TarInfo:
        member = tarfile.TarInfo(str(path.relative_to(_ROOT)))
        member.mode, member.mtime = mode, int(mtime)
        member.uid, member.gid = self._owner
        return member


class _Body:
    """A reply, as a file for `tarfile`."""

    def __init__(self, reply: Reply, seconds: float) -> None:
        self._reply, self._seconds = reply, seconds

    def read(self, size: int) -> bytes:
        return self._reply.read(deadline_in(self._seconds), size=size)


@contextmanager
def _explaining(path: PurePosixPath) -> Iterator[None]:
    try:
        yield
    except (EngineError, tarfile.TarError) as error:
        raise StartFailed(f"Cannot put the job's code in {quote(str(path))}: {str(error)[:500]}.") from None
