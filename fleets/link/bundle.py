"""The agent as one file that any host's Python can run."""

import hashlib
import io
import zipfile
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files

_ENTRY_POINT = b"from agent.main import main\n\nmain()\n"


@dataclass(frozen=True)
class Bundle:
    name: str  # Changes with the content, so a host that has a file of this name is up to date.
    content: bytes = field(repr=False)


@cache
def agent_bundle() -> Bundle:
    """Return the zipapp to start as `python -I -S BUNDLE STATE_DIR`. Equal sources give equal bytes."""
    sources = {"__main__.py": _ENTRY_POINT}
    for source in files("fleets.agent").iterdir():
        if source.name.endswith(".py"):
            sources[f"agent/{source.name}"] = source.read_bytes()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(sources):
            # A bare ZipInfo has a fixed date and no compression, whose bytes would vary with zlib's version.
            archive.writestr(zipfile.ZipInfo(name), sources[name])
    content = buffer.getvalue()
    return Bundle(name=f"agent-{hashlib.sha256(content).hexdigest()[:16]}.pyz", content=content)
