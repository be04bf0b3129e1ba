"""The agent as one file that any host's Python can run."""

import hashlib
import io
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable

_ENTRY_POINT = b"from agent.main import main\n\nmain()\n"


@dataclass(frozen=True)
class Bundle:
    name: str  # Changes with the content, so a host that has a file of this name is up to date.
    content: bytes = field(repr=False)


@cache
def agent_bundle() -> Bundle:
    """Return the zipapp to start as `python -I -S BUNDLE STATE_DIR`. Equal sources give equal bytes."""
    sources = {"__main__.py": _ENTRY_POINT, **dict(_sources(files("fleets.agent"), "agent"))}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(sources):
            # A bare ZipInfo has a fixed date and no compression, whose bytes would vary with zlib's version.
            archive.writestr(zipfile.ZipInfo(name), sources[name])
    content = buffer.getvalue()
    return Bundle(name=f"agent-{hashlib.sha256(content).hexdigest()[:16]}.pyz", content=content)


def _sources(package: Traversable, path: str) -> Iterator[tuple[str, bytes]]:
    for entry in package.iterdir():
        if entry.is_dir():
            yield from _sources(entry, f"{path}/{entry.name}")
        elif entry.name.endswith(".py"):
            yield f"{path}/{entry.name}", entry.read_bytes()
