"""The agent, or a gateway's keeper, as one file that any host's Python can run."""

import hashlib
import io
import marshal
import threading
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable
from importlib.util import MAGIC_NUMBER, source_hash

_UNCHECKED = (1).to_bytes(4, "little")  # The flags of PEP 552: compared with no date and no source.
_building = threading.Lock()


@dataclass(frozen=True)
class Bundle:
    name: str  # Changes with the sources, so a host that has a file of this name is up to date.
    content: bytes = field(repr=False)


def agent_bundle() -> Bundle:
    return bundle_of("fleets.agent")


def bundle_of(package: str) -> Bundle:
    """Return the zipapp to start as `python -I -S BUNDLE STATE_DIR`."""
    with _building:  # A whole rack may ask at once.
        return _build(package)


@cache
def _build(package: str) -> Bundle:
    top = package.rpartition(".")[2]
    entry_point = f"from {top}.main import main\n\nmain()\n".encode()
    sources = {"__main__.py": entry_point, **dict(_sources(files(package), top))}
    buffer, digest = io.BytesIO(), hashlib.sha256()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, source in sorted(sources.items()):
            digest.update(f"{name} {len(source)}\n".encode() + source)
            for member, content in ((name, source), (f"{name}c", _bytecode(name, source))):
                archive.writestr(zipfile.ZipInfo(member), content, zipfile.ZIP_DEFLATED, compresslevel=1)
    return Bundle(name=f"{top}-{digest.hexdigest()[:16]}.pyz", content=buffer.getvalue())


def _bytecode(name: str, source: bytes) -> bytes:
    """Compiling is most of an agent's start. A Python of another version passes over this, for the source."""
    code = compile(source, name, "exec", dont_inherit=True, optimize=0)
    return MAGIC_NUMBER + _UNCHECKED + source_hash(source) + marshal.dumps(code)


def _sources(package: Traversable, path: str) -> Iterator[tuple[str, bytes]]:
    for entry in package.iterdir():
        if entry.is_dir():
            yield from _sources(entry, f"{path}/{entry.name}")
        elif entry.name.endswith(".py"):
            yield f"{path}/{entry.name}", entry.read_bytes()
