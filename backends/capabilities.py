"""What a backend may do besides launching machines. It has a capability by inheriting from it.

The rules of `protocol.py` hold here too, and every method that changes something is safe to repeat.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from uuid import UUID

from backends.needs import Found, Need
from backends.offers import Offer
from backends.protocol import Json, Machine, Order, Reservation, Ticket


class DiskState(StrEnum):
    CREATING = "creating"
    READY = "ready"
    FAILED = "failed"
    LEAVING = "leaving"


@dataclass(frozen=True)
class DiskOrder:
    token: UUID
    name: str
    region: str
    zone: str
    size_gb: int
    tags: Mapping[str, str] = field(default_factory=dict)
    options: Json = field(default_factory=dict)  # The fields that only this backend's volumes have.


@dataclass(frozen=True)
class Disk:
    id: str
    region: str
    zone: str
    size_gb: int
    state: DiskState
    price: float | None = None  # In dollars an hour.
    message: str = ""
    # By the id of each machine that it is attached to, or on its way to or from: where it may show up
    # there, likeliest first. A path may be a shell pattern. Empty until it is attached, and while it leaves.
    devices: Mapping[str, Sequence[str]] = field(default_factory=dict)
    kind: str = ""  # The backend's own word, for `Offer.takes_disk`.
    is_shared: bool = False  # Containers on several machines can mount it at once.


class Volumes(ABC):
    """Unless they are `AttachedVolumes`, a container mounts them as it is made: see `Container.volumes`."""

    def volume_region(self, name: str) -> str:
        """A region as a user wrote it, in the spelling of the offers. Calls nobody."""
        return name.lower()

    @abstractmethod
    def volume_zones(self, region: str) -> Sequence[str]:
        """Where a new volume can be, the best first. A region that has volumes and no zones gives `[""]`."""

    @abstractmethod
    def create_volume(self, order: DiskOrder) -> Disk:
        """One order gives at most one disk. Without `HAS_IDEMPOTENCY_KEY`, its caller looks for it first."""

    @abstractmethod
    def find_volume(
        self, region: str, *, disk_id: str | None = None, token: UUID | None = None
    ) -> Disk | None:
        """By one of the two. The id may be of a disk that this server did not make."""

    @abstractmethod
    def delete_volume(self, disk: Disk) -> None:
        """It is gone once `find_volume` says so."""


class AttachedVolumes(Volumes):
    """Block devices, which come and go while a machine runs."""

    CAN_FORCE_DETACH = False

    @abstractmethod
    def attach_volume(self, disk: Disk, machine_id: str) -> None:
        """It is attached once `find_volume` shows its devices."""

    @abstractmethod
    def detach_volume(self, disk: Disk, machine_id: str, *, force: bool) -> None:
        """It is detached once `find_volume` no longer names the machine, which may be gone."""


class PlacementGroups(ABC):
    @abstractmethod
    def fabrics_of(self, offer: Offer, details: Json, reservation: Reservation | None) -> Sequence[str]:
        """The networks on which such a machine can join a group, the best first. `details` are the listing's.

        Where a region has only one, its name is empty.
        """

    @abstractmethod
    def create_placement_group(self, region: str, fabric: str, name: str, token: UUID) -> None:
        """A machine can join it as soon as this returns. Raises `Throttled` while it is not ready."""

    @abstractmethod
    def delete_placement_group(self, region: str, name: str) -> None:
        """Fails unless it is gone by the time that this returns."""


class Reservations(ABC):
    @abstractmethod
    def find_reservations(self, name: str) -> Sequence[Reservation]:
        """The active ones that a run's `reservation` names. Another provider's name gives none."""


class Searches(ABC):
    """For a marketplace that `HAS_LIVE_OFFERS`, and too many to list. Its `survey` is only a sample."""

    @abstractmethod
    def search(self, need: Need) -> Found:
        """The few best, in the order in which they would be tried. Some may fall short of the need."""


class ComputeGroups(ABC):
    """For providers that make a whole cluster in one call, and end it as one.

    To `launch`, `find`, `terminate` and `inventory`, a group is one machine, with an id of its own.
    """

    @abstractmethod
    def prepare_group(self, order: Order, size: int) -> Ticket:
        """In place of `prepare`, for a listing that has this among its `group_sizes`."""

    @abstractmethod
    def find_members(self, ticket: Ticket) -> Sequence[Machine]:
        """By rank, or none until the provider has ranked them. One that has disappeared is `GONE`.

        A member has a `hostname` only once it has its `internal_address` in the group's network too.
        """


@dataclass(frozen=True)
class GatewayOrder:
    """The arguments of `prepare_gateway`, for a backend to pass on."""

    token: UUID
    name: str
    region: str
    public_key: str
    instance_type: str | None
    is_public: bool
    tags: Mapping[str, str]
    is_behind_balancer: bool


class Gateways(ABC):
    @abstractmethod
    def prepare_gateway(
        self,
        token: UUID,
        name: str,
        region: str,
        public_key: str,
        *,
        instance_type: str | None = None,
        is_public: bool = True,
        tags: Mapping[str, str] | None = None,
        is_behind_balancer: bool = False,
    ) -> Ticket:
        """A machine without Docker, small unless its type is named. It launches and ends as any other.

        It has ports 80 and 443 open, or behind a balancer only port 80, to that alone. It may reach port 22
        of the hosts in its network. `is_public` holds whatever the backend gives its hosts.
        """


@dataclass(frozen=True)
class BalancerOrder:
    token: UUID
    region: str
    certificate: str  # The provider's name for one that it manages.
    is_public: bool
    tags: Mapping[str, str] = field(default_factory=dict)


class Balancers(ABC):
    """A load balancer before a gateway. It ends TLS, and passes requests on to port 80 of the machine."""

    @abstractmethod
    def check_certificate(self, region: str, certificate: str, domain: str | None) -> None:
        """Raise `Fatal` unless it is issued, and covers `*.domain`."""

    @abstractmethod
    def provide_balancer(self, order: BalancerOrder, machine: Ticket) -> str | None:
        """Take the next steps towards one that leads to this machine alone. Once there, return its name.

        That is its host name. The machine must have been prepared with `is_behind_balancer`.
        """

    @abstractmethod
    def delete_balancer(self, region: str, token: UUID) -> bool:
        """Take the next steps towards its end. Say whether nothing of it is left."""
