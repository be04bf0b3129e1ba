"""Putting code on the host's own file system, where nothing that was there before may be lost."""

from __future__ import annotations

import errno
import os
import shutil
from pathlib import Path, PurePosixPath
from typing import Callable, Iterator

from ..folder import WorkloadFolder
from ..runtime import StartFailed, quote
from .delivery import Layout

_BLOCK_BYTES = 2**20


class HostDestination:
    def __init__(self, layout: Layout, folder: WorkloadFolder, heed: Callable[[], None]) -> None:
        self.layout = layout
        self._own_folder, self._agents_folder = folder.work, folder.state_path
        self._heed = heed
        self._placed: set[Path] = set()  # Only these may be replaced, as when `files` go over the repo.

    def is_shared(self, path: PurePosixPath) -> bool:
        return self._own_folder not in (Path(path), *Path(path).parents)

    def is_occupied(self, path: PurePosixPath) -> bool:
        if not Path(path).is_dir():
            return os.path.lexists(path)
        return any(
            not self.layout.is_scaffolding(path / entry.name)
            or (entry.name != "lost+found" and self.is_occupied(path / entry.name))
            for entry in Path(path).iterdir()
        )

    def put(self, source: Path, path: PurePosixPath) -> None:
        if self.is_shared(path) and self._agents_folder in (Path(path), *Path(path).parents):
            raise StartFailed(
                f"The `path` of {quote(path.name)} leads out of the job's own folder, into the agent's. "
                "Give it one without `..`, as in `../data:data`."
            )
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        for new, target in list(self._moves(source, Path(path))):  # A conflict is found before any move.
            self._heed()
            if self._may_replace(target):
                target.unlink(missing_ok=True)
            self._move(new, target)
            self._placed.add(target)

    def _moves(self, source: Path, target: Path) -> Iterator[tuple[Path, Path]]:
        self._heed()
        target = Path(os.path.realpath(target.parent), target.name)
        may_replace = self._may_replace(target)
        if _is_real_folder(source) and target.is_dir() and not (may_replace and target.is_symlink()):
            for child in source.iterdir():
                yield from self._moves(child, target / child.name)
        elif not os.path.lexists(target) or (may_replace and not _is_real_folder(target)):
            yield source, target
        elif not self._is_same(source, target):
            if target.is_dir():
                raise StartFailed(
                    f"{quote(str(target))} is a folder. End the `path` in `files` with the file's name."
                )
            raise StartFailed(
                f"{quote(str(target))} exists on the host with other content, and a job without a container "
                "does not replace it. Remove it, or give another `path` in `files`."
            )

    def _may_replace(self, path: Path) -> bool:
        return not self._placed.isdisjoint((path, *path.parents))

    def _is_same(self, source: Path, target: Path) -> bool:
        if source.is_symlink():
            return target.is_symlink() and os.readlink(source) == os.readlink(target)
        if not (source.is_file() and target.is_file()):
            return False
        with source.open("rb") as new, target.open("rb") as old:
            while (block := new.read(_BLOCK_BYTES)) == old.read(_BLOCK_BYTES):
                if not block:
                    return True
                self._heed()
        return False

    def _move(self, source: Path, target: Path) -> None:
        try:
            source.rename(target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            partial = target.with_name(f".dstackd-{os.urandom(8).hex()}")  # A stop leaves no half of it.
            try:
                self._copy(source, partial)
                partial.rename(target)
            finally:
                _remove(partial)

    def _copy(self, source: Path, target: Path) -> None:
        pending = [(source, target)]
        while pending:
            source, target = pending.pop()
            self._heed()
            if source.is_symlink():
                target.symlink_to(os.readlink(source))
                continue
            if source.is_dir():
                target.mkdir()
                pending += [(child, target / child.name) for child in source.iterdir()]
            else:
                with source.open("rb") as old, target.open("xb") as new:
                    while block := old.read(_BLOCK_BYTES):
                        new.write(block)
                        self._heed()
            shutil.copystat(source, target)


def _is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _remove(path: Path) -> None:
    if _is_real_folder(path):
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
