"""The home folder of a container's user, which is needed before the container can be described."""

from __future__ import annotations

import re

from ..folder import WorkloadFolder
from ..polling import deadline_in
from .engine import Engine, EngineRefused
from .images import Image
from .naming import container_labels, container_name, container_path
from .reference import Reference
from .removal import remove_container


def find_home(
    engine: Engine, folder: WorkloadFolder, reference: Reference, image: Image, user: str | None
) -> str:
    if image.env.get("HOME"):
        return image.env["HOME"]
    account = (user or image.user).partition(":")[0]
    if account in ("", "0", "root"):
        return "/root"
    # The file comes in a tar archive, whose headers end in NUL and look nothing like its lines.
    for line in re.split(r"[\0\n]+", _read_passwd(engine, folder, reference).decode(errors="replace")):
        fields = line.split(":")
        if len(fields) == 7 and account in (fields[0], fields[2]):
            return fields[5] or "/"
    return "/"  # As Docker has it for a number that no account has.


def _read_passwd(engine: Engine, folder: WorkloadFolder, reference: Reference) -> bytes:
    """An image's files can be read only through a container. This one is never started."""
    probe = {"Image": str(reference), "Entrypoint": ["true"], "Labels": container_labels(folder)}
    engine.call("POST", "/containers/create", {"name": container_name(folder.allocation_id)}, probe)
    try:
        reply = engine.open("GET", f"{container_path(folder.allocation_id)}/archive", {"path": "/etc/passwd"})
        return reply.read_all(deadline_in(engine.seconds))
    except EngineRefused:
        return b""
    finally:
        remove_container(engine, folder.allocation_id)
