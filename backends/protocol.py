"""What a backend must do. `capabilities.py` has what it may do besides.

A method that calls the provider has a time-out, repeats nothing, waits for no operation that is slow, and
fails only with a `BackendError`. Its caller stores each step, and may be killed between any two.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from enum import StrEnum
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar
from uuid import UUID

from backends.errors import BackendError, NoCapacity, OverQuota
from backends.offers import Listing, Offer, PriceRow
from backends.types import BackendType
from dstackd.core.specs.base import Spec

CALL_TIMEOUT = timedelta(seconds=20)  # For one request to a provider.
# Everything that costs money carries both, from the call that creates it.
SERVER_TAG = "dstackd-server"
TOKEN_TAG = "dstackd-token"

Json = dict[str, Any]


class BackendConfig(Spec):
    """An entry of `backends` in the server's configuration. Secrets go under `creds` or `kubeconfig`."""

    type: BackendType
    regions: list[str] | None = None

    @property
    def uses_server_identity(self) -> bool:
        """Whether it signs in as the server's machine, or with its programs or files. For global admins."""
        return False

    def with_files_read(self, folder: Path) -> Self:
        """Put in the content of the files that it names, from `folder`. Raises `Refused`."""
        return self


@dataclass(frozen=True)
class Reservation:
    id: str
    region: str
    zone: str
    instance_type: str
    has_room: bool
    details: Json = field(default_factory=dict)  # The backend's own.


@dataclass(frozen=True)
class RegistryLogin:
    username: str
    password: str = field(repr=False)


@dataclass(frozen=True)
class Limits:
    """The upper ends of a job's `resources`, for an offer that was cut down to their lower ends."""

    cpus: int | None = None
    memory_mib: int | None = None
    disk_mib: int | None = None


@dataclass(frozen=True)
class Container:
    """What an offer that `is_container` starts. It runs `container_script`, as root, and not the job."""

    image: str
    login: RegistryLogin | None = None
    is_privileged: bool = False
    shm_mib: int | None = None
    volumes: Mapping[str, str] = field(default_factory=dict)  # From a path in it to a `Disk.id`.
    host_paths: Mapping[str, str] = field(default_factory=dict)  # From a path in it to one on its host.
    read_only_paths: Sequence[str] = ()  # Of its `volumes`.
    limits: Limits = Limits()


@dataclass(frozen=True)
class Order:
    token: UUID  # The idempotency key, and the value of `TOKEN_TAG`.
    name: str  # For people. Not unique.
    offer: Offer  # With its zone and the size of its disk.
    public_key: str
    tags: Mapping[str, str] = field(default_factory=dict)  # They win over those of the configuration.
    details: Json = field(default_factory=dict)  # The listing's.
    is_clustered: bool = False  # It gets the fastest network that its type has.
    placement_group: str | None = None
    reservation: Reservation | None = None
    container: Container | None = None  # Set if the offer `is_container`.


@dataclass(frozen=True)
class Ticket:
    """One launch, whole. It is stored before the first call, and every later call gets it unchanged."""

    token: UUID
    region: str
    zone: str | None
    user: str  # Whom the boot script lets in.
    request: Json  # The backend's own. It holds no secret.
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)  # These are stored encrypted.


class MachineState(StrEnum):
    STARTING = "starting"
    RUNNING = "running"
    STOPPED = "stopped"  # It will not run, but it exists, and may be billed.
    LEAVING = "leaving"
    GONE = "gone"


class Loss(StrEnum):
    """Why a machine does not run, where the provider says."""

    INTERRUPTED = "interrupted"
    NO_CAPACITY = "no_capacity"
    OVER_QUOTA = "over_quota"
    BAD_IMAGE = "bad_image"  # It cannot be pulled, or cannot run the script. No other offer would do better.

    @classmethod
    def of(cls, failure: BackendError) -> "Loss | None":
        """For a launch that was accepted, and has failed since."""
        if isinstance(failure, NoCapacity):
            return cls.NO_CAPACITY
        return cls.OVER_QUOTA if isinstance(failure, OverQuota) else None


@dataclass(frozen=True)
class Jump:
    """An SSH server through which a machine is reached."""

    hostname: str
    port: int
    user: str
    private_key: str = field(repr=False)


@dataclass(frozen=True)
class Machine:
    id: str
    state: MachineState
    hostname: str | None = None  # Where the server is to reach it.
    internal_address: str | None = None
    port: int = 22
    loss: Loss | None = None
    message: str = ""  # The provider's words for the state.
    jump: Jump | None = None


class ResourceKind(StrEnum):
    MACHINE = "machine"
    ADDRESS = "address"
    VOLUME = "volume"
    BALANCER = "balancer"  # Its token is that of its order.
    LOGIN = "login"  # For a registry, stored at the provider for one launch.


@dataclass(frozen=True)
class Resource:
    """Something in the account that carries this server's id."""

    kind: ResourceKind
    id: str
    region: str
    zone: str | None
    token: UUID | None
    instance_type: str | None = None
    spot: bool = False
    is_stopped: bool = False
    price: float | None = None  # In dollars an hour. A machine's comes from the offers instead.


@dataclass(frozen=True)
class Inventory:
    resources: Sequence[Resource]
    unseen: Mapping[str, str] = field(default_factory=dict)  # Regions that did not answer whole, and why.


@dataclass(frozen=True)
class Survey:
    listings: Sequence[Listing]
    unseen: Mapping[str, str] = field(default_factory=dict)  # Regions that did not answer, and why.
    good_for: timedelta = timedelta()  # If longer than `SURVEY_EVERY`, as where searches are rationed.


@dataclass(frozen=True)
class Finding:
    """One line of `dstackd backend check`."""

    subject: str
    is_ok: bool
    message: str

    @classmethod
    def of(cls, subject: str, attempt: Callable[[], str]) -> Self:
        try:
            return cls(subject, True, attempt())
        except BackendError as error:
            return cls(subject, False, str(error))


Config = TypeVar("Config", bound=BackendConfig)


class Backend(ABC, Generic[Config]):
    """One account at one provider. Threads share it, and making it calls nobody."""

    CONFIG: ClassVar[type[BackendConfig]]
    IN_CATALOGUE: ClassVar[bool] = True
    # For how long after a launch `find` may still miss the machine.
    READ_LAG: ClassVar[timedelta] = timedelta()
    LEAST_BOOT_TIME_LIMIT: ClassVar[timedelta] = timedelta()
    SURVEY_EVERY: ClassVar[timedelta] = timedelta(minutes=5)
    # Its offers change by the minute, so a plan asks for them: with a survey, unless it takes `Searches`.
    HAS_LIVE_OFFERS: ClassVar[bool] = False
    # They are what is free, so each launch's end asks for a survey.
    OFFERS_FOLLOW_USE: ClassVar[bool] = False
    # Without one, a launch whose answer was lost is looked for, until `READ_LAG` is over, before the next.
    HAS_IDEMPOTENCY_KEY: ClassVar[bool] = True

    def __init__(self, config: Config, server_id: UUID) -> None:
        self.config = config
        self.server_id = server_id

    def ownership_tags(self, token: UUID) -> dict[str, str]:
        return {SERVER_TAG: self.server_id.hex, TOKEN_TAG: token.hex}

    def ownership_name(self, token: UUID) -> str:
        """In place of the tags, where there are none. It has 57 characters of `[a-z0-9-]`."""
        return f"dstackd-{self.server_id.hex[:16]}-{token.hex}"

    def token_in(self, name: str) -> UUID | None:
        """None unless it begins with an `ownership_name` of this server's."""
        found = re.match(f"dstackd-{self.server_id.hex[:16]}-([0-9a-f]{{32}})", name)
        return UUID(found[1]) if found else None

    def warm_up(self) -> None:
        """Do now what would make the first launch slow, such as loading an SDK. Calls no API."""

    @abstractmethod
    def check(self) -> str:
        """Try the credentials and what the configuration names. Return the account's id."""

    @abstractmethod
    def diagnose(self) -> Iterator[Finding]:
        """Try credentials, permissions, image and network, creating nothing. Never raises."""

    @abstractmethod
    def check_tags(self, tags: Mapping[str, str]) -> None:
        """Raise `Fatal` for a tag that the provider forbids. Calls nobody."""

    @abstractmethod
    def survey(self, rows: Iterable[PriceRow]) -> Survey:
        """What this account can launch, of the catalogue's `rows`. Fails only if no region answers."""

    @abstractmethod
    def prepare(self, order: Order) -> Ticket:
        """Settle image, network and firewall. It may create only what is free and shared by all machines."""

    @abstractmethod
    def launch(self, ticket: Ticket) -> Machine:
        """However often it is called, one ticket gives at most one machine."""

    @abstractmethod
    def find(self, ticket: Ticket) -> Machine | None:
        """By the ticket alone, as the launch's answer may be lost. None: the provider knows of none."""

    def complete(self, ticket: Ticket, machine: Machine) -> Machine:
        """Give a running machine that has no `hostname` what its launch could not. Safe to repeat."""
        return machine

    @abstractmethod
    def terminate(self, ticket: Ticket) -> Machine | None:
        """Ask for the machine's end, and answer as `find` does. Safe to repeat.

        It is `LEAVING` until all that came with it, such as an address, has gone too.
        """

    @abstractmethod
    def inventory(self) -> Inventory:
        """All that carries this server's id and is not gone or leaving. Fails only if no region answers."""

    @abstractmethod
    def remove(self, resource: Resource) -> None:
        """Delete anything of the inventory but a volume. Safe to repeat, and to be repeated while listed."""
