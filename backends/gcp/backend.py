"""Google Compute Engine. The SDK is imported by the first call or by `warm_up`, not by this module."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from uuid import UUID

from backends.capabilities import GatewayOrder, Gateways
from backends.gcp import diagnosis, inventory, listings, machines, tickets
from backends.gcp.config import GcpConfig
from backends.gcp.placement import GcpPlacementGroups
from backends.gcp.project import Project
from backends.gcp.reservations import GcpReservations
from backends.gcp.volumes import GcpVolumes
from backends.offers import PriceRow
from backends.protocol import (
    Backend,
    Finding,
    Inventory,
    Machine,
    Order,
    Resource,
    Survey,
    Ticket,
)
from backends.tags import refuse_own_tags


class GcpBackend(Backend[GcpConfig], GcpVolumes, GcpPlacementGroups, GcpReservations, Gateways):
    CONFIG = GcpConfig
    READ_LAG = timedelta(seconds=30)  # An insert whose answer was lost may not have its operation yet.

    def __init__(self, config: GcpConfig, server_id: UUID) -> None:
        super().__init__(config, server_id)
        self.project = Project(config, server_id)

    def warm_up(self) -> None:
        self.project.api.warm_up()

    def check(self) -> str:
        self.check_tags(self.config.tags or {})
        diagnosis.check(self.project)
        return self.project.id

    def diagnose(self) -> Iterator[Finding]:
        return diagnosis.diagnose(self.project)

    def check_tags(self, tags: Mapping[str, str]) -> None:
        refuse_own_tags(tags)
        self.project.labels(UUID(int=0), tags)

    def survey(self, rows: Iterable[PriceRow]) -> Survey:
        return listings.survey(self.project, rows)

    def prepare(self, order: Order) -> Ticket:
        return tickets.host_ticket(self.project, order)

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
        order = GatewayOrder(
            token, name, region, public_key, instance_type, is_public, tags or {}, is_behind_balancer
        )
        self.check_tags(order.tags)
        return tickets.gateway_ticket(self.project, order)

    def launch(self, ticket: Ticket) -> Machine:
        return machines.launch(self.project, ticket)

    def find(self, ticket: Ticket) -> Machine | None:
        return machines.find(self.project, ticket)

    def terminate(self, ticket: Ticket) -> Machine | None:
        return machines.terminate(self.project, ticket)

    def inventory(self) -> Inventory:
        return inventory.take_inventory(self.project)

    def remove(self, resource: Resource) -> None:
        inventory.remove(self.project, resource)
