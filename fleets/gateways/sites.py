"""How a service gets onto a gateway. This is all of gateways that the runs use."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any
from uuid import UUID

from dstackd.core.changes import Changes
from dstackd.core.errors import Refused
from dstackd.core.models import Project
from dstackd.core.specs.references import EntityReference


@dataclass(frozen=True)
class SiteOrder:
    """None of it changes while the service lives. The mappings are in the configuration's wire form."""

    name: str | None  # None only in a plan.
    gateway: bool | EntityReference | None
    https: bool | None  # None: if the gateway has a certificate.
    auth: bool
    rate_limits: Sequence[dict[str, Any]]
    model: dict[str, Any] | None


class ReplicaState(Enum):
    JOINING = auto()
    SERVING = auto()
    LEAVING = auto()  # It may still have requests.
    FAILED = auto()


@dataclass(frozen=True)
class Registration:
    state: ReplicaState
    message: str = ""


def check_site(project: Project, order: SiteOrder) -> bool:
    """Say whether a gateway would serve it. Raises `Refused`."""
    if order.gateway:
        raise Refused("The project has no gateway.")
    return False


def publish_site(changes: Changes, project: Project, owner_id: UUID, order: SiteOrder) -> str | None:
    """Return its address, without a final slash, or None if no gateway is to serve it. Raises `Refused`."""
    check_site(project, order)
    return None


def set_replicas(changes: Changes, owner_id: UUID, allocation_ids: Collection[UUID]) -> None:
    """Have exactly these get its requests, each at its `port`. Called at every pass of the owner."""
    raise NotImplementedError


def load_registrations(owner_id: UUID) -> dict[UUID, Registration]:
    """By allocation. One that has left is absent. Each change nudges `Task.PROCESS_RUN` with the owner."""
    raise NotImplementedError


def withdraw_site(changes: Changes, owner_id: UUID) -> None:
    """Its name is free for another as soon as this commits."""
    raise NotImplementedError
