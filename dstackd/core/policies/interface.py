from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

Kind = Literal["run", "fleet", "volume", "gateway"]


@dataclass(frozen=True)
class Proposal:
    """What a user plans or applies. It does not say which, so that a plan shows what applying will do."""

    kind: Kind
    user: str
    project: str
    spec: dict[str, Any] = field(repr=False)  # As the API's JSON has it. The policy's own copy.


# Changes the proposal's spec in place, or returns another, or raises `Refused`.
Policy = Callable[[Proposal], dict[str, Any] | None]


class PolicyFailure(Exception):
    """A policy gave no verdict. The message is a clause that is safe to show."""
