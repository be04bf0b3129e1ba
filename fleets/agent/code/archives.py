"""Users' tar archives. The server checks one when it is uploaded, and the host again as it unpacks it."""

from __future__ import annotations

import os
import tarfile
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Callable, Iterator, Tuple

MAX_ENTRIES = 200_000
MAX_DEPTH = 100
MAX_LINKED_BYTES = 2**30  # Hard links cost an archive nothing, but become copies on another file system.

_BLOCK_BYTES = 2**20
_MAX_HEADER_BYTES = 16 * 1024
_MAX_NAME_BYTES, _MAX_LINK_BYTES = 255, 4095  # Linux's limits.
_MAX_GLOBAL_FIELDS = 16  # tarfile copies them for each member.
_LONG_HEADERS = (b"x", b"X", b"g", b"L", b"K")  # PAX's and GNU's.

Parts = Tuple[str, ...]  # A path within the archive's folder.


class BadArchive(Exception):
    """The message is the cause in words, without a full stop."""


def check_archive(file: IO[bytes], *, has_root: bool) -> None:
    """With `has_root` it holds one file or folder, whose own name does not count."""
    with _reading(file) as archive:
        for _ in _checked_members(archive, _Tree(has_root)):
            pass


def unpack_archive(file: IO[bytes], target: Path, *, has_root: bool, heed: Callable[[], None]) -> None:
    """Create `target`. `heed` is called often, and may raise to break off."""
    tree = _Tree(has_root)
    if not has_root:
        target.mkdir()
    with _reading(file) as archive:
        for member, parts in _checked_members(archive, tree):
            heed()
            path = target.joinpath(*map(_native, parts))
            path.parent.mkdir(parents=True, exist_ok=True)
            if member.isdir():
                path.mkdir(exist_ok=True)
                path.chmod(member.mode & 0o777 | 0o700)
            elif member.issym():
                path.symlink_to(_native(member.linkname))
            elif member.islnk():
                os.link(target.joinpath(*map(_native, tree.locate(member.linkname))), path)
            else:
                _write_file(archive, member, path, heed)


class _Header(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, buf: Any, encoding: str, errors: str) -> Any:
        """tarfile would read a long header of any size into memory."""
        header = super().frombuf(buf, encoding, errors)
        if header.type in _LONG_HEADERS and not 0 <= header.size <= _MAX_HEADER_BYTES:
            raise BadArchive(f"it has a header of more than {_MAX_HEADER_BYTES // 1024} KiB")
        return header


@contextmanager
def _reading(file: IO[bytes]) -> Iterator[tarfile.TarFile]:
    try:
        # No client compresses, so refusing to decompress rules out bombs at no cost.
        with tarfile.open(fileobj=file, mode="r:", encoding="utf-8", tarinfo=_Header) as archive:
            yield archive
    except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError, MemoryError):
        raise BadArchive("it is not a whole, uncompressed tar archive") from None


def _checked_members(archive: tarfile.TarFile, tree: _Tree) -> Iterator[tuple[tarfile.TarInfo, Parts]]:
    for member in iter(archive.next, None):
        archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header in memory.
        if len(archive.pax_headers) > _MAX_GLOBAL_FIELDS:
            raise BadArchive(f"its global header has more than {_MAX_GLOBAL_FIELDS} fields")
        parts = tree.add(member)
        # A long header can make a file reach over those after it, and so unpack the same bytes many times.
        if member.isreg() and member.offset_data + member.size > archive.offset:
            raise tarfile.ReadError
        yield member, parts
    # After the first header, tarfile takes a damaged one for the end.
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError
    if tree.lacks_root:
        raise BadArchive("it is empty")


def _write_file(
    archive: tarfile.TarFile, member: tarfile.TarInfo, path: Path, heed: Callable[[], None]
) -> None:
    content = archive.extractfile(member)
    assert content is not None
    with path.open("xb") as file:
        while block := content.read(_BLOCK_BYTES):
            file.write(block)
            heed()
    path.chmod(member.mode & 0o777 | 0o400)
    with suppress(ValueError, OverflowError):  # A time that no clock has is no reason to lose the file.
        os.utime(path, (member.mtime, member.mtime))


def _native(name: str) -> str:
    """The same bytes on disk as in the archive, whatever the agent's locale."""
    return os.fsdecode(_encode(name))


def _encode(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


class _Tree:
    """The members so far. Each is below real folders only, so none is written through a link."""

    def __init__(self, has_root: bool) -> None:
        self._has_root = has_root
        self._root: str | None = None
        # A folder is a dict, a file its size, and a symbolic link None. The archive's own is under "".
        self._top: dict[str, Any] = {} if has_root else {"": {}}
        self._count = 0
        self._linked_bytes = 0

    @property
    def lacks_root(self) -> bool:
        return self._has_root and self._root is None

    def add(self, member: tarfile.TarInfo) -> Parts:
        # The client names the root after the last part of the local path, even if that is `..`.
        if self.lacks_root and (member.isdir() or member.name != "..") and not member.name.startswith("../"):
            self._root = member.name.partition("/")[0]
        parts = self.locate(member.name)
        *above, name = ("", *parts)
        folder = self._top
        for step in above:
            folder = folder[step] if step in folder else self._insert(folder, step, {})
            if not isinstance(folder, dict):
                raise BadArchive(f"{_show(member.name)} is inside a link or a file")
        if name not in folder:
            self._insert(folder, name, {} if member.isdir() else self._measure(member, parts))
        elif not (member.isdir() and isinstance(folder[name], dict)):
            raise BadArchive(f"{_show(member.name)} is in it twice")
        return parts

    def locate(self, name: str) -> Parts:
        root, _, rest = name.partition("/")
        parts = _split(rest if self._has_root else name)
        if not root or ".." in parts or (self._has_root and root != self._root):
            raise BadArchive(f"{_show(name)} is outside its folder")
        if len(parts) > MAX_DEPTH or "\0" in name:
            raise BadArchive(f"{_show(name)} is more than {MAX_DEPTH} folders deep, or holds a NUL")
        if any(len(_encode(part)) > _MAX_NAME_BYTES for part in parts):
            raise BadArchive(f"{_show(name)} has a name of more than {_MAX_NAME_BYTES} bytes")
        return parts

    def _insert(self, folder: dict[str, Any], name: str, entry: Any) -> Any:
        self._count += 1
        if self._count > MAX_ENTRIES:
            raise BadArchive(f"it has more than {MAX_ENTRIES} files and folders")
        return folder.setdefault(name, entry)

    def _size_of(self, parts: Parts) -> int | None:
        entry: Any = self._top
        for step in ("", *parts):
            entry = entry.get(step) if isinstance(entry, dict) else None
        return entry if isinstance(entry, int) else None

    def _measure(self, member: tarfile.TarInfo, parts: Parts) -> int | None:
        if member.issym():
            _check_symlink(member, depth=len(parts) - 1)
            return None
        if member.islnk():
            size = self._size_of(self.locate(member.linkname))
            if size is None:
                raise BadArchive(f"the hard link {_show(member.name)} points to no file in it")
            self._linked_bytes += size
            if self._linked_bytes > MAX_LINKED_BYTES:
                raise BadArchive(f"its hard links stand for more than {MAX_LINKED_BYTES >> 30} GiB")
            return size
        if member.issparse():
            raise BadArchive(f"{_show(member.name)} is a sparse file, which could unpack to any size")
        if not member.isreg() or member.size < 0:
            raise BadArchive(f"{_show(member.name)} is a device, a pipe or another special file")
        return member.size


def _check_symlink(member: tarfile.TarInfo, *, depth: int) -> None:
    """A `..` after a name could climb out of wherever another link leads, so all must come first."""
    if len(_encode(member.linkname)) > _MAX_LINK_BYTES or "\0" in member.linkname:
        raise BadArchive(f"the target of the link {_show(member.name)} is too long, or holds a NUL")
    steps = _split(member.linkname)
    climbs = steps.count("..")
    if member.linkname[:1] in ("", "/") or climbs > depth or ".." in steps[climbs:]:
        raise BadArchive(
            f"the link {_show(member.name)} points outside its folder, to {_show(member.linkname)}"
        )


def _split(path: str) -> Parts:
    return tuple(part for part in path.split("/") if part not in ("", "."))


def _show(name: str) -> str:
    return repr(name[:200])
