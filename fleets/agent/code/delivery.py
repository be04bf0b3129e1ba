"""Gets a job's repo and files ready in its folder, and hands them to the runtime to put in place."""

from __future__ import annotations

import os
import posixpath
import shutil
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Iterator, NamedTuple, Protocol

from ..control import Switchboard
from ..folder import WorkloadFolder
from ..protocol import Blob, Code, Repo
from ..runtime import StartFailed, explaining, lock_unless_told, pause_unless_told, quote
from .archives import BadArchive, unpack_archive
from .checkout import check_out
from .git import Git
from .uploads import AwaitedUpload


class Layout(NamedTuple):
    """The folders that a job's paths start from."""

    cwd: PurePosixPath
    home: PurePosixPath

    def resolve(self, path: str) -> PurePosixPath:
        full = self.home / path[1:].lstrip("/") if (path + "/").startswith("~/") else self.cwd / path
        return PurePosixPath("/", posixpath.normpath(full).lstrip("/"))

    def repo_dir(self, code: Code | None) -> PurePosixPath:
        return self.resolve(code["repo"]["path"]) if code and code["repo"] else self.cwd

    def is_scaffolding(self, folder: PurePosixPath) -> bool:
        """Whether a folder is there only for the job's or the file system's sake, and is no content."""
        return folder in (self.cwd, *self.cwd.parents) or folder.name == "lost+found"


class Destination(Protocol):
    """The file system that the job will see."""

    layout: Layout

    def is_shared(self, path: PurePosixPath) -> bool:
        """Whether other jobs of the host may see it too."""

    def is_occupied(self, path: PurePosixPath) -> bool:
        """Whether anything but an empty folder is there."""

    def put(self, source: Path, path: PurePosixPath) -> None:
        """Folders merge with those that exist. `source` may be used up."""


def deliver_code(
    code: Code, destination: Destination, folder: WorkloadFolder, switchboard: Switchboard
) -> None:
    repo, resolve = code["repo"], destination.layout.resolve
    os.umask(0o022)
    with explaining("Cannot prepare the job's code"):
        repo = repo if repo and _has_room(repo, destination) else None
        stage = _Stage(folder, switchboard)
        blobs = [archive["upload"] for archive in code["archives"]]
        stage.ask([repo["upload"], *blobs] if repo and repo["upload"] else blobs)
        pieces = [(stage.repo(repo), resolve(repo["path"]))] if repo else []
        for archive in code["archives"]:
            source = stage.unpack(archive["upload"], archive["path"], has_root=True)
            pieces.append((source, resolve(archive["path"])))
        with _taking_turns(folder, switchboard, any(destination.is_shared(path) for _, path in pieces)):
            if repo and not _has_room(repo, destination):  # Another job has come first.
                del pieces[0]
            for source, path in pieces:
                with explaining(f"Cannot put the job's code in {quote(str(path))}"):
                    destination.put(source, path)
    shutil.rmtree(folder.code, ignore_errors=True)


def _has_room(repo: Repo, destination: Destination) -> bool:
    path = destination.layout.resolve(repo["path"])
    if not destination.is_occupied(path):
        return True
    if repo["if_exists"] == "skip":
        return False
    raise StartFailed(
        f"The repo's folder {quote(str(path))} exists and is not empty. "
        "In `repos`, choose another `path`, or set `if_exists: skip` to use what is there."
    )


@contextmanager
def _taking_turns(folder: WorkloadFolder, switchboard: Switchboard, is_shared: bool) -> Iterator[None]:
    """So that no job takes another's half-placed code for the whole."""
    fd = os.open(folder.path.parent, os.O_RDONLY)
    try:
        if is_shared:
            lock_unless_told(switchboard, fd)
        yield
    finally:
        os.close(fd)


class _Stage:
    def __init__(self, folder: WorkloadFolder, switchboard: Switchboard) -> None:
        self._folder, self._switchboard = folder, switchboard
        self._count = 0
        folder.code.mkdir(exist_ok=True)

    def ask(self, blobs: list[Blob]) -> None:
        """They then arrive while git works."""
        for blob in blobs:
            AwaitedUpload.of(blob, self._folder).ask()
        self._folder.record_pull()
        self._switchboard.announce()

    def repo(self, repo: Repo) -> Path:
        clone, upload = repo["clone"], repo["upload"]
        if clone is None:
            assert upload is not None, "a repo with neither is not sent"
            return self.unpack(upload, repo["path"], has_root=False)
        target = self._folder.code / "repo"
        with Git(clone, self._folder.code, self._switchboard) as git:
            check_out(git, clone, target, partial(self._await, upload) if upload else None)
        return target

    def unpack(self, blob: Blob, path: str, *, has_root: bool) -> Path:
        self._count += 1
        target = self._folder.code / str(self._count)
        heed = partial(pause_unless_told, self._switchboard)
        try:
            with self._await(blob).open("rb") as file:
                unpack_archive(file, target, has_root=has_root, heed=heed)
        except BadArchive as error:
            raise StartFailed(f"The archive for {quote(path)} is refused: {error}.") from None
        return target

    def _await(self, blob: Blob) -> Path:
        return AwaitedUpload.of(blob, self._folder).await_whole(self._switchboard)
