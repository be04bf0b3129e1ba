"""A project's machines as plain values, for decisions."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from uuid import UUID

from backends.offers import Offer
from fleets.decisions.blocks import Blocks, Layout


@dataclass(frozen=True)
class Host:
    """An instance that has been set up."""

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

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.offer.hardware, self.total_blocks)

    def price_of(self, blocks: Blocks) -> float:
        return self.offer.price * len(blocks) / self.total_blocks

    def offer_of(self, blocks: Blocks) -> Offer:
        return replace(self.offer, hardware=self.layout.share(blocks), price=self.price_of(blocks))


@dataclass(frozen=True)
class FleetCapacity:
    id: UUID
    name: str
    hosts: tuple[Host, ...]
    is_local: bool = False
    is_cluster: bool = False
    env: Mapping[str, str] = field(default_factory=dict)  # For every job on it.
