"""Small files in the data folder that only the server's user may read."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def read_or_create(path: Path, make: Callable[[], str]) -> str:
    """Return the file's text, writing it first if need be. Of processes that race, all see the same text."""
    if not path.exists():
        with _draft(path, f"{make()}\n".encode()) as draft, suppress(FileExistsError):
            path.hardlink_to(draft)
    return path.read_text(encoding="utf-8-sig").strip()


def replace(path: Path, content: bytes) -> None:
    with _draft(path, content) as draft:
        draft.replace(path)


@contextmanager
def _draft(path: Path, content: bytes) -> Iterator[Path]:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)
