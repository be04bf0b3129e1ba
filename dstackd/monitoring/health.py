"""Whether the server's own parts work."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Check:
    name: str
    is_ok: bool
    detail: str


def check_parts() -> list[Check]:
    """The database, Redis, beat and the workers. Never raises."""
    return []


def check_loops() -> list[Check]:
    """Each loop's lag."""
    return []
