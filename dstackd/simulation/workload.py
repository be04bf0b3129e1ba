"""What a simulation replays: hosts, the people who share them, and their jobs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from uuid import UUID

from fleets.decisions.capacity import FleetCapacity, Host
from runs.decisions.seats import Seat, Waiting
from runs.decisions.standing import Limits, Owner


@dataclass(frozen=True, eq=False)
class Submission:
    waiting: Waiting  # As the pass sees it, which is without the real duration.
    submitted_at: datetime
    duration: timedelta
    stop_duration: timedelta

    @property
    def gpus(self) -> int:
        """That it asks for, on all its nodes."""
        demand = self.waiting.demand
        return (demand.resources.gpu.count.min or 0) * demand.nodes if demand.resources.gpu else 0


@dataclass(frozen=True)
class Workload:
    submissions: Sequence[Submission]  # Oldest first.
    fleets: Mapping[UUID, Sequence[FleetCapacity]]  # By project. They are empty, and launch nothing.
    names: Mapping[Owner, str]  # `project`, or `project/user`.
    measured_from: datetime
    measured_until: datetime
    limits: Mapping[Owner, Limits] = field(default_factory=dict)

    @cached_property
    def hosts(self) -> dict[UUID, Host]:
        return {host.id: host for own in self.fleets.values() for fleet in own for host in fleet.hosts}

    @cached_property
    def gpus(self) -> int:
        return sum(len(host.offer.hardware.gpus) for host in self.hosts.values())

    @property
    def unit(self) -> str:
        """What utilization and shares are counted in."""
        return "GPU" if self.gpus else "block"

    @property
    def units(self) -> int:
        return self.gpus or sum(host.total_blocks for host in self.hosts.values())

    def units_of(self, seats: Sequence[Seat]) -> int:
        return sum(len(seat.gpus if self.gpus else seat.blocks) for seat in seats)
