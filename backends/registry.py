"""Which backends this server has. Only loading one imports its SDK."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from backends.protocol import Backend
from backends.types import BackendType
from dstackd.core.errors import Refused

ENTRY_POINT_GROUP = "dstackd.backends"

_BUILT_IN = {
    "aws": "backends.aws.backend:AwsBackend",
    "gcp": "backends.gcp.backend:GcpBackend",
    "kubernetes": "backends.kubernetes.backend:KubernetesBackend",
    "nebius": "backends.nebius.backend:NebiusBackend",
    "runpod": "backends.runpod.backend:RunpodBackend",
    "vastai": "backends.vastai.backend:VastBackend",
}


class BackendNotAvailable(Refused):
    code = "backend_not_available"


def backend_types() -> list[BackendType]:
    """The client fails on a type that it does not know, so an entry point with such a name is left out."""
    return [kind for kind in BackendType if kind in _entry_points() and kind is not BackendType.REMOTE]


def backend_class(kind: str) -> type[Backend[Any]]:
    if kind not in backend_types():
        raise BackendNotAvailable(
            f"This server has no backend '{kind[:40]}'. It has: {', '.join(backend_types())}."
        )
    try:
        loaded: type[Backend[Any]] = _entry_points()[kind].load()
    except (ImportError, AttributeError) as error:
        raise BackendNotAvailable(f"The backend '{kind}' cannot be loaded: {error}.") from None
    return loaded


@cache
def _entry_points() -> dict[str, EntryPoint]:
    own = {name: EntryPoint(name, path, ENTRY_POINT_GROUP) for name, path in _BUILT_IN.items()}
    return own | {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}
