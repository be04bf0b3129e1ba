"""A project's machines as plain values, for decisions."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from uuid import UUID

from backends.offers import Offer, Place
from fleets.decisions.blocks import Blocks, Layout
from fleets.decisions.requisitions import OPEN_FLEET, Terms
from fleets.specs.fleet import FleetSpec

DETACHING = "is still detaching a volume"  # A trouble that passes.

IMAGINED_FLEET_ID = UUID(int=0)


@dataclass(frozen=True)
class Host:
    """An instance that has been set up, or as it is expected to be."""

    id: UUID
    name: str
    number: int
    hostname: str
    offer: Offer
    total_blocks: int
    free_blocks: Blocks
    internal_address: str = "127.0.0.1"  # Where the other nodes of a task find it.
    user: str = ""  # As whom they sign in.
    trouble: str | None = None  # Why it gets no jobs for now. Completes "the instance ...".
    is_silent: bool = False  # Not for long enough to be trouble, but any other host is the better choice.
    runs_images: bool = False
    is_held: bool = False

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.offer.hardware, self.total_blocks)

    @cached_property
    def kind(self) -> object:
        """Equal for hosts that differ at most in their free disk, and quick to hash."""
        offer = replace(self.offer, hardware=replace(self.offer.hardware, disk_mib=0))
        return _kind_of(offer, self.total_blocks, self.runs_images)

    @cached_property
    def gpu_name(self) -> str:
        """As a quota names it."""
        gpus = self.offer.hardware.gpus
        return gpus[0].name.lower() if gpus else ""

    def price_of(self, blocks: Blocks) -> float:
        return self.offer.price * len(blocks) / self.total_blocks

    def offer_of(self, blocks: Blocks) -> Offer:
        return replace(self.offer, hardware=self.layout.share(blocks), price=self.price_of(blocks))


@dataclass(frozen=True)
class Growth:
    """What a cloud fleet may yet get."""

    terms: Terms
    room: int | None = None  # For more instances. None: no limit.
    leaving: int = 0  # Each gives its room back once it is gone.
    place: Place | None = None  # Of a cluster that has a machine.
    coming: tuple[Host, ...] = ()  # Starting, or held for a replica that is about to be placed.


@dataclass(frozen=True)
class FleetCapacity:
    id: UUID
    name: str
    hosts: tuple[Host, ...]
    is_local: bool = False
    is_cluster: bool = False
    env: Mapping[str, str] = field(default_factory=dict)  # For every job on it.
    growth: Growth | None = None
    is_autocreated: bool = False  # Others may use its idle instances, but it launches none for them.
    lender: str | None = None  # The project that it belongs to, if that is another.

    def runs_in_container(self, host: Host, *, needs_container: bool) -> bool:
        """The local fleet is for a quick start, which a pull of the default image would spoil."""
        return host.runs_images and (needs_container or not self.is_local)

    @cached_property
    def kinds(self) -> list[list[Host]]:
        """Its hosts by their kind, the smallest disk first."""
        kinds: dict[object, list[Host]] = {}
        for host in self.hosts:
            kinds.setdefault(host.kind, []).append(host)
        return [sorted(alike, key=lambda host: host.offer.hardware.disk_mib) for alike in kinds.values()]

    @property
    def label(self) -> str:
        return f"{self.lender}/{self.name}" if self.lender else self.name

    @property
    def is_imagined(self) -> bool:
        return self.id == IMAGINED_FLEET_ID


@lru_cache(maxsize=4096)
def _kind_of(*_: object) -> object:
    return object()


@cache
def imagined_fleet() -> FleetCapacity:
    """The one that would be created for a run. It rules out no offer."""
    terms = Terms.of(FleetSpec.model_validate({"configuration": OPEN_FLEET, "profile": {}}))
    return FleetCapacity(IMAGINED_FLEET_ID, "", (), is_cluster=True, growth=Growth(terms))
