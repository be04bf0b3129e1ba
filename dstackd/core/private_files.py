"""Files that only the server's user may read. Each appears whole or not at all, and outlasts a power cut."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def read_or_create(path: Path, make: Callable[[], str]) -> str:
    """Return the file's text, writing it first if need be. Of processes that race, all see the same text."""
    if not path.exists():
        _make_folder(path)
        with suppress(FileExistsError), _drafting(path, publish=os.link) as draft:
            draft.write_text(f"{make()}\n", encoding="utf-8")
    return path.read_text(encoding="utf-8-sig").strip()


def replace(path: Path, content: bytes) -> None:
    _make_folder(path)
    with replacing(path) as draft:
        draft.write_bytes(content)


@contextmanager
def replacing(path: Path, *, owner: os.stat_result | None = None) -> Iterator[Path]:
    """Gives an empty file. If the block succeeds, it takes the path's place. The folder must exist."""
    with _drafting(path, publish=os.replace, owner=owner) as draft:
        yield draft


def _make_folder(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)


@contextmanager
def _drafting(
    path: Path, *, publish: Callable[[Path, Path], None], owner: os.stat_result | None = None
) -> Iterator[Path]:
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    draft = Path(name)
    try:
        if owner is not None and os.geteuid() == 0:
            os.fchown(descriptor, owner.st_uid, owner.st_gid)
        yield draft
        os.fsync(descriptor)
        publish(draft, path)
    finally:
        os.close(descriptor)
        draft.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
