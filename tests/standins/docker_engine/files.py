"""A container's files as the archive operations see them: its image, with its mounts on top."""

import io
import lzma
import os
import posixpath
import pwd
import shutil
import stat
import tarfile
import zlib
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from .description import Violation
from .messages import Refusal

_MOST_LINKS = 255
_GO_TYPE_BITS = {stat.S_IFDIR: 1 << 31, stat.S_IFLNK: 1 << 27, stat.S_IFIFO: 1 << 25, stat.S_IFSOCK: 1 << 24}
_TOP = PurePosixPath("/")

Owner = tuple[int, int]


class Mount(NamedTuple):
    source: Path
    is_writable: bool = True


class Files:
    """Owners are only recorded, and show in the archives that it packs. A missing path raises `OSError`."""

    def __init__(self, root: Path, mounts: dict[str, Mount]) -> None:
        self._mounts = {_TOP: Mount(root)} | {PurePosixPath(key): value for key, value in mounts.items()}
        self._owners: dict[Path, Owner] = {}

    def mount(self) -> None:
        """Make the missing sources and mount points, as each operation does first."""
        for target in sorted(self._mounts.keys() - {_TOP}):
            source = self._mounts[target].source
            if not source.exists():
                source.mkdir(parents=True)
            if source.is_dir():
                (self._outside(self._resolve(str(target.parent))) / target.name).mkdir(0o755, True, True)

    def make_folder(self, path: str) -> None:
        self._outside(self._resolve(path)).mkdir(parents=True, exist_ok=True)

    def describe(self, path: str) -> dict[str, Any]:
        found = self._entry(path).lstat()
        return {
            "name": posixpath.basename(path.rstrip("/")) or "/",
            "size": found.st_size,
            "mode": _GO_TYPE_BITS.get(stat.S_IFMT(found.st_mode), 0) | found.st_mode & 0o777,
            "mtime": datetime.fromtimestamp(found.st_mtime, UTC).isoformat(),
            "linkTarget": str(self._resolve(path)) if stat.S_ISLNK(found.st_mode) else "",
        }

    def pack(self, path: str) -> bytes:
        top, content = self._entry(path), io.BytesIO()

        def with_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
            uid, gid = self._owners.get(top / member.name.partition("/")[2], (0, 0))
            member.uid, member.gid, member.uname, member.gname = uid, gid, "", ""
            return member

        with tarfile.open(fileobj=content, mode="w") as archive:
            archive.add(top, posixpath.basename(path.rstrip("/")) or ".", filter=with_owner)
        return content.getvalue()

    def unpack(self, path: str, content: IO[bytes], *, keeps_kinds: bool, owner: Owner | None) -> None:
        """What came before a bad member stays."""
        folder = self._resolve(path)
        if not stat.S_ISDIR(self._outside(folder).lstat().st_mode):
            raise Refusal(500, "extraction point is not a directory")
        if not self._mounts[self._mount_point(folder)].is_writable:
            raise Refusal(500, "mounted volume is marked read-only")
        try:
            with tarfile.open(fileobj=content, mode="r|*") as archive:
                for member in archive:
                    place = self._clear_place(folder, member, keeps_kinds=keeps_kinds)
                    if place != self._outside(folder):
                        self._create(place, member, archive, folder)
                        self._owners[place] = owner or (member.uid, member.gid)
        except (OSError, EOFError, tarfile.TarError, zlib.error, lzma.LZMAError) as error:
            raise Refusal(500, f"Error processing tar file(exit status 1): {error}") from None

    def _clear_place(self, folder: PurePosixPath, member: tarfile.TarInfo, *, keeps_kinds: bool) -> Path:
        name = _within(folder, member.name)
        inside = self._resolve(str(name.parent)) / name.name
        if not self._mounts[self._mount_point(inside)].is_writable:
            raise OSError(f"open {name}: read-only file system")
        place = self._outside(inside)
        place.parent.mkdir(parents=True, exist_ok=True)
        if os.path.lexists(place):
            is_folder = stat.S_ISDIR(place.lstat().st_mode)
            if keeps_kinds and is_folder != member.isdir():
                old, new = ("directory", "non-directory") if is_folder else ("non-directory", "directory")
                raise OSError(f'cannot overwrite {old} "{name}" with {new} "{folder}"')
            if not is_folder:
                place.unlink()
            elif not member.isdir() and name != folder:
                if inside in self._mounts:
                    raise OSError(f"unlinkat {name}: device or resource busy")
                shutil.rmtree(place)
        return place

    def _create(
        self, place: Path, member: tarfile.TarInfo, archive: tarfile.TarFile, folder: PurePosixPath
    ) -> None:
        if member.issym():
            if not member.linkname.startswith("/"):
                _within(folder, posixpath.join(posixpath.dirname(member.name), member.linkname), is_link=True)
            place.symlink_to(member.linkname)
            return
        if member.isdir():
            place.mkdir(exist_ok=True)
        elif member.islnk():
            os.link(self._entry(str(_within(folder, member.linkname))), place, follow_symlinks=False)
            return
        elif member.isfifo():
            os.mkfifo(place)
        elif member.isfile():
            with place.open("xb") as file:
                shutil.copyfileobj(archive.extractfile(member), file)
        else:
            raise Violation("the stand-in makes no devices")
        # Docker is root, which no folder keeps out.
        place.chmod(member.mode & 0o777 | (0o700 if member.isdir() else 0))
        os.utime(place, (member.mtime, member.mtime))

    def _entry(self, path: str) -> Path:
        """A link is followed only if something comes after it, if only a slash."""
        parent, name = posixpath.split(path)
        if name in ("", ".", ".."):
            return self._outside(self._resolve(path))
        return self._outside(self._resolve(parent) / name)

    def _resolve(self, path: str) -> PurePosixPath:
        """Follow links as the container would, so never out of it."""
        done, rest, links = _TOP, path.split("/"), 0
        while rest:
            part = rest.pop(0)
            step = done.parent if part == ".." else done / part
            if not self._outside(step).is_symlink():
                done = step
                continue
            if (links := links + 1) > _MOST_LINKS:
                raise Refusal(500, f"evalSymlinksInScope: too many links in {path}")
            target = str(self._outside(step).readlink())
            done, rest = _TOP if target.startswith("/") else done, [*target.split("/"), *rest]
        return done

    def _mount_point(self, inside: PurePosixPath) -> PurePosixPath:
        return next(each for each in (inside, *inside.parents) if each in self._mounts)

    def _outside(self, inside: PurePosixPath) -> Path:
        point = self._mount_point(inside)
        return self._mounts[point].source / inside.relative_to(point)


def host_account(user: str) -> Owner:
    """For `copyUIDGID`, Docker 20.10 looks the container's user up on the host, and not in the image."""
    try:
        account = pwd.getpwuid(int(user)) if user.isdigit() else pwd.getpwnam(user)
    except KeyError:
        raise Refusal(500, f'getent unable to find entry "{user}" in passwd database') from None
    return account.pw_uid, account.pw_gid


def _within(folder: PurePosixPath, name: str, *, is_link: bool = False) -> PurePosixPath:
    path = PurePosixPath(posixpath.normpath(f"{folder}/{name}").replace("//", "/"))
    if not path.is_relative_to(folder):
        raise OSError(f'invalid symlink to "{name}"' if is_link else f'"{name}" is outside of "{folder}"')
    return path
