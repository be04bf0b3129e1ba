"""The parts of an image's name."""

from __future__ import annotations

from typing import NamedTuple

_DOCKER_HUB = "https://index.docker.io/v1/"  # The name under which Docker files Hub's logins.


class Reference(NamedTuple):
    repository: str
    version: str  # A digest, else a tag. Never empty, which would pull every tag.
    registry: str

    @property
    def may_have_moved(self) -> bool:
        return self.version == "latest"

    def __str__(self) -> str:
        return f"{self.repository}{'@' if ':' in self.version else ':'}{self.version}"


def parse_reference(image: str) -> Reference:
    """Split it as Docker does. Whether it is valid is for the engine to say."""
    name, _, digest = image.partition("@")
    repository, colon, tag = name.rpartition(":")
    if not colon or "/" in tag:  # That colon is before a registry's port.
        repository, tag = name, ""
    first, slash, _ = repository.partition("/")
    is_host = slash and ("." in first or ":" in first or first == "localhost")
    registry = first if is_host and first not in ("docker.io", "index.docker.io") else _DOCKER_HUB
    return Reference(repository, digest or tag or "latest", registry)
