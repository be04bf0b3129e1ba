"""The shapes of fleets, their instances and their plans on the wire."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, NotRequired
from uuid import UUID

from typing_extensions import TypedDict

from backends.resources import GpuVendor
from backends.types import BackendType
from backends.wire import InstanceTypeReply, OfferReply
from dstackd.core.api.wire import Json, PlanAction
from dstackd.core.specs.schemas import holding
from fleets.specs.fleet import FleetSpec
from fleets.statuses import FleetStatus, Health, InstanceStatus

DumpedFleetSpec = Annotated[Json, holding(FleetSpec)]
HealthStatus = Annotated[str, holding(Health)]


class GpuDriverReply(TypedDict):
    vendor: GpuVendor
    version: str


class InstanceReply(TypedDict):
    id: UUID
    project_name: str
    name: str
    fleet_id: UUID
    fleet_name: str
    instance_num: int
    hostname: str | None
    status: Annotated[str, holding(InstanceStatus)]
    unreachable: bool
    health_status: HealthStatus
    termination_reason: str | None
    termination_reason_message: str | None
    """Also says why a host is not ready."""
    created: datetime
    finished_at: datetime | None
    backend: BackendType | None
    """`remote` for SSH hosts and the local fleet."""
    instance_type: InstanceTypeReply | None
    region: str | None
    """Holds the error of an instance that has one, since the CLI prints no other text."""
    availability_zone: str | None
    price: float | None
    """In dollars an hour."""
    gpu_driver: GpuDriverReply | None
    total_blocks: int | None
    busy_blocks: int


class FleetReply(TypedDict):
    id: UUID
    name: str
    project_name: str
    spec: DumpedFleetSpec
    created_at: datetime
    status: Annotated[str, holding(FleetStatus)]
    status_message: str | None
    instances: list[InstanceReply]


class FleetOffers(TypedDict):
    offers: list[OfferReply]
    total_offers: int
    max_offer_price: float | None
    no_offers_reason: NotRequired[str | None]
    backend_problems: NotRequired[Sequence[str]]


class FleetPlanReply(FleetOffers):
    """Only a cloud fleet has offers."""

    project_name: str
    user: str
    spec: DumpedFleetSpec
    effective_spec: DumpedFleetSpec
    """With the server's policies applied, and without private keys."""
    current_resource: FleetReply | None
    """The fleet that has this name. To update it, send it to `fleets/apply`."""
    action: PlanAction


class HealthEventReply(TypedDict):
    timestamp: datetime
    status: HealthStatus
    message: str


class HealthCheckReply(TypedDict):
    collected_at: datetime
    status: HealthStatus
    events: list[HealthEventReply]


class HealthChecksReply(TypedDict):
    health_checks: list[HealthCheckReply]
