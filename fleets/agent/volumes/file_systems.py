"""What is on a disk. One that may hold anybody's data is never formatted."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from ..control import Switchboard
from ..polling import deadline_in, is_due
from ..runtime import wait_unless_told
from . import as_root
from .as_root import VolumeError
from .devices import partitions_of

_LABEL = "dstackd"
_NOTHING_FOUND = 2  # Which blkid also says of a device that it cannot read.
_CHUNK_BYTES = 1024 * 1024
_STALL_SECONDS = 120


class FileSystem(NamedTuple):
    device: Path
    kind: str
    is_ours: bool  # An agent has made it.


def provide_file_system(disk: Path, switchboard: Switchboard, *, is_new: bool) -> FileSystem:
    """Return the disk's one file system, which is made if the disk is blank."""
    found = _probe(disk)
    if not found:
        _prove_blank(disk, switchboard, is_new=is_new)
        as_root.run("mkfs.ext4", "-q", "-m", "0", "-E", "nodiscard", "-L", _LABEL, str(disk))
        return FileSystem(disk, "ext4", is_ours=True)
    probes = {disk: found} if "TYPE" in found else {part: _probe(part) for part in partitions_of(disk)}
    usable = [
        FileSystem(device, facts["TYPE"], is_ours=facts.get("LABEL") == _LABEL)
        for device, facts in probes.items()
        if facts.get("USAGE") == "filesystem"
    ]
    if len(usable) == 1:
        return usable[0]
    content = found.get("TYPE") or f"partitions with {len(usable)} file systems"
    raise VolumeError(f"its disk holds {content}, and a volume must be blank or hold one file system")


def _probe(device: Path) -> dict[str, str]:
    """From the device itself, not from blkid's cache. Signatures that contradict each other raise."""
    reply = as_root.run("blkid", "-p", "-o", "export", str(device), fine=(0, _NOTHING_FOUND))
    facts = dict(line.partition("=")[::2] for line in reply.output.splitlines())
    # sudo may warn of its own affairs, such as a host name that does not resolve.
    complaints = [line for line in reply.errors.splitlines() if not line.startswith("sudo:")]
    if not facts and (complaints or reply.status != _NOTHING_FOUND):
        raise VolumeError(f"blkid cannot tell what is on {device}: {' '.join(complaints)[:200]}")
    return facts


def _prove_blank(disk: Path, switchboard: Switchboard, *, is_new: bool) -> None:
    """blkid knows only so many formats, and misses a damaged one. So all of the disk must be zeros.

    A new disk need only be readable: it can hold nothing, and if it is encrypted it may read as noise.
    """
    argv = ("head", "-c", str(_CHUNK_BYTES), str(disk)) if is_new else ("cat", str(disk))
    reader = as_root.start(*argv)
    assert reader.stdout is not None
    with reader.stdout as stream:  # Closing it ends the reader.
        size = 0
        while chunk := _read(stream.fileno(), switchboard):
            if not is_new and chunk != bytes(len(chunk)):
                raise VolumeError("its disk holds data but no known file system, so it is not formatted")
            size += len(chunk)
        as_root.finish(reader, argv[0])
    if size < _CHUNK_BYTES:
        raise VolumeError(f"only {size} bytes of {disk} can be read")


def _read(fd: int, switchboard: Switchboard) -> bytes:
    give_up_at = deadline_in(_STALL_SECONDS)
    while not wait_unless_told(switchboard, fd, give_up_at):
        if is_due(give_up_at):
            raise VolumeError(f"its disk has not answered for {_STALL_SECONDS} s")
    return os.read(fd, _CHUNK_BYTES)
