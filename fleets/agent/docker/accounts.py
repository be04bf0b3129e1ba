"""A container's user, as the image's own files describe it."""

from __future__ import annotations

import re
from typing import Tuple

from ..folder import WorkloadFolder
from ..polling import deadline_in
from .engine import Engine, EngineRefused
from .images import Image
from .naming import container_labels, container_name, container_path
from .reference import Reference
from .removal import remove_container

Owner = Tuple[int, int]


def find_home(
    engine: Engine, folder: WorkloadFolder, reference: Reference, image: Image, user: str | None
) -> str:
    if image.env.get("HOME"):
        return image.env["HOME"]
    account = (user or image.user).partition(":")[0]
    if account in ("", "0", "root"):
        return "/root"
    entry = _find_entry(_read_passwd(engine, folder, reference), account, fields=7)
    return (entry[5] if entry else "") or "/"  # As Docker has it for a number that no account has.


def find_owner(engine: Engine, allocation_id: str, image: Image, user: str | None) -> Owner:
    """For a container that exists. A name that its image lacks counts as root, and fails at the start."""
    account, _, group = (user or image.user).partition(":")
    entry = _find_entry(_read_file(engine, allocation_id, "/etc/passwd"), account or "0", fields=7)
    uid, gid = entry[2:4] if entry else (account, "0")
    if group:
        entry = _find_entry(_read_file(engine, allocation_id, "/etc/group"), group, fields=4)
        gid = entry[2] if entry else group
    return int(uid) if uid.isdecimal() else 0, int(gid) if gid.isdecimal() else 0


def _find_entry(archive: bytes, name_or_number: str, *, fields: int) -> list[str] | None:
    # The file comes in a tar archive, whose headers end in NUL and look nothing like its lines.
    entries = (line.split(":") for line in re.split(r"[\0\n]+", archive.decode(errors="replace")))
    return next((each for each in entries if len(each) == fields and name_or_number in each[0:3:2]), None)


def _read_passwd(engine: Engine, folder: WorkloadFolder, reference: Reference) -> bytes:
    """An image's files can be read only through a container. This one is never started."""
    probe = {"Image": str(reference), "Entrypoint": ["true"], "Labels": container_labels(folder)}
    engine.call("POST", "/containers/create", {"name": container_name(folder.allocation_id)}, probe)
    try:
        return _read_file(engine, folder.allocation_id, "/etc/passwd")
    finally:
        remove_container(engine, folder.allocation_id)


def _read_file(engine: Engine, allocation_id: str, path: str) -> bytes:
    try:
        reply = engine.open("GET", f"{container_path(allocation_id)}/archive", {"path": path})
        return reply.read_all(deadline_in(engine.seconds))
    except EngineRefused:
        return b""
