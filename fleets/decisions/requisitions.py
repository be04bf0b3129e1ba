"""What a cloud instance has to be: its fleet's terms, and what the run that it is launched for adds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Annotated

from pydantic import BeforeValidator, PlainSerializer

from backends.market import Wish
from backends.matching import MIB_PER_GB, OfferFilter, hardware_mismatch, offer_mismatch
from backends.offers import Feature, Hardware, Offer, Place
from backends.resources import DEFAULT_RESOURCES, CpuArch, ResourcesSpec
from dstackd.core.specs.base import Spec
from dstackd.core.specs.durations import NEVER
from fleets.decisions.blocks import Layout, decide_total_blocks
from fleets.specs.fleet import FleetSpec
from fleets.specs.sizes import FleetNodes

IDLE_AFTER_A_RUN = timedelta(minutes=5)
IDLE_IN_A_FLEET = timedelta(days=3)
OPEN_FLEET: dict[str, object] = {"nodes": "0..", "spot_policy": "auto"}

# Stored by name, as a feature's words may change.
StoredFeature = Annotated[
    Feature,
    BeforeValidator(lambda name: Feature.__members__.get(name, name)),
    PlainSerializer(lambda feature: feature.name, when_used="json"),
]


class Requisition(Spec):
    """A run's part. It is empty for an instance that a fleet launches by itself."""

    wanted: OfferFilter | None = None
    resources: ResourcesSpec | None = None
    whole_host: bool = False
    nodes: int = 1  # How many new instances its run waits for together.
    needs: list[StoredFeature] = []
    why_no_containers: str | None = "a fleet cannot keep: let its `nodes` start at 0"  # As for a `Wish`.
    places: list[list[Place]] = []  # For each volume mount, where its volumes are.
    disk_kinds: list[list[str]] = []  # And what they are.
    tags: dict[str, str] = {}
    idle_duration: int | None = None

    @property
    def is_for_a_run(self) -> bool:
        return self.wanted is not None


@dataclass(frozen=True)
class Terms:
    """A cloud fleet's part."""

    nodes: FleetNodes
    wanted: OfferFilter
    resources: ResourcesSpec | None = None
    blocks: int | None = 1  # None: auto.
    tags: Mapping[str, str] = field(default_factory=dict)
    idle_duration: int | None = None

    @classmethod
    def of(cls, spec: FleetSpec) -> "Terms":
        configuration, profile = spec.configuration, spec.merged_profile
        assert configuration.nodes is not None, "a cloud fleet is admitted only with `nodes`"
        blocks = configuration.blocks if isinstance(configuration.blocks, int) else None
        return cls(
            configuration.nodes,
            profile.offer_filter,
            configuration.resources,
            blocks,
            profile.tags or {},
            profile.idle_duration,
        )

    def wish(self, requisition: Requisition, *, near: Place | None = None) -> Wish:
        """`near` is where a cluster's other instances are."""
        own = self.resources or (None if requisition.is_for_a_run else DEFAULT_RESOURCES)
        filters = [self.wanted, *filter(None, [requisition.wanted])]
        resources = [each for each in (own, requisition.resources) if each]
        # Most images are for x86 only, so ARM must be asked for: as such, or by a name that implies it.
        takes_arm = any(each.instance_types or each.reservation for each in filters) or any(
            each.cpu.arch or (each.gpu and each.gpu.name) for each in resources
        )

        def why_not(hardware: Hardware) -> str | None:
            if hardware.arch is CpuArch.ARM and not takes_arm:
                return "has an ARM CPU"
            return self._why_not(own, hardware) or self._why_no_room(requisition, hardware)

        return Wish(
            filters=filters,
            disks=[each.disk.size for each in resources if each.disk],
            why_not=why_not,
            disk_kinds=requisition.disk_kinds,
            places=[*requisition.places, *([[near]] if near else [])],
            resources=resources,
            why_no_containers=self.why_no_containers(requisition),
            needs=requisition.needs,
            nodes=requisition.nodes,
        )

    def preview(self, *, near: Place | None) -> Wish:
        """For the fleet's plan. One that keeps no instances shows the containers that its runs may get."""
        return self.wish(
            Requisition() if self.nodes.target else Requisition(why_no_containers=None), near=near
        )

    def why_no_containers(self, requisition: Requisition) -> str | None:
        return requisition.why_no_containers or (
            None if self.blocks == 1 else "a fleet cannot split into `blocks`"
        )

    def mismatch(self, offer: Offer) -> str | None:
        """Why an instance no longer belongs, as after an update. Completes "the instance ..."."""
        return offer_mismatch(self.wanted, offer) or self._why_not(self.resources, offer.hardware)

    def idle_limit(self, requisition: Requisition) -> timedelta | None:
        """The shorter of the fleet's and the run's. None means never."""
        given = [
            seconds for seconds in (self.idle_duration, requisition.idle_duration) if seconds is not None
        ]
        if not given:
            return IDLE_AFTER_A_RUN if requisition.is_for_a_run else IDLE_IN_A_FLEET
        return min((timedelta(seconds=seconds) for seconds in given if seconds != NEVER), default=None)

    def _why_not(self, resources: ResourcesSpec | None, hardware: Hardware) -> str | None:
        if self.blocks and (hardware.cpus % self.blocks or len(hardware.gpus) % self.blocks):
            return f"cannot be split into {self.blocks} equal `blocks`"
        return hardware_mismatch(resources, hardware) if resources else None

    def _why_no_room(self, requisition: Requisition, hardware: Hardware) -> str | None:
        if (wanted := requisition.resources) is None:
            return None
        layout = Layout(hardware, decide_total_blocks(hardware, self.blocks))
        if requisition.whole_host or layout.total == 1:
            return hardware_mismatch(wanted, hardware)
        if hardware.gpus:
            return None if layout.fewest_blocks(wanted, layout.all_blocks) else "has no blocks that fit"
        # These blocks are all alike, and may be hundreds: only the fewest that are enough can fit.
        share = max(
            (wanted.cpu.count.min or 0) * layout.total / hardware.cpus,
            (wanted.memory.min or 0) * MIB_PER_GB * layout.total / max(hardware.memory_mib, 1),
        )
        return hardware_mismatch(wanted, layout.share(range(min(math.ceil(share) or 1, layout.total))))
