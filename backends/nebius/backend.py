"""Nebius AI Cloud. The SDK is imported by the first call or by `warm_up`, not by this module."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from hashlib import sha256
from uuid import UUID

from backends.errors import Fatal
from backends.nebius import diagnosis, inventory, listings, machines, tickets
from backends.nebius.api import load_sdk
from backends.nebius.config import NebiusConfig
from backends.nebius.names import check_labels
from backends.nebius.placement import NebiusPlacementGroups
from backends.nebius.tenant import Tenant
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


class NebiusBackend(Backend[NebiusConfig], NebiusPlacementGroups):
    CONFIG = NebiusConfig
    READ_LAG = timedelta(seconds=30)  # Nebius does not promise that a new instance can be read at once.

    def __init__(self, config: NebiusConfig, server_id: UUID) -> None:
        super().__init__(config, server_id)
        self.tenant = Tenant(config, server_id)

    def warm_up(self) -> None:
        load_sdk()

    def check(self) -> str:
        """Other `projects` make another account, since neither can see what the other has left."""
        self.check_tags(self.config.tags or {})
        diagnosis.check(self.tenant)
        if self.config.projects is None:
            return self.tenant.id
        digest = sha256(" ".join(sorted(self.config.projects)).encode()).hexdigest()
        return f"{self.tenant.id}/projects-{digest[:12]}"

    def diagnose(self) -> Iterator[Finding]:
        try:
            self.check_tags(self.config.tags or {})
        except Fatal as error:
            yield Finding("configuration", False, str(error))
        yield from diagnosis.diagnose(self.tenant)

    def check_tags(self, tags: Mapping[str, str]) -> None:
        refuse_own_tags(tags)
        check_labels(tags)

    def survey(self, rows: Iterable[PriceRow]) -> Survey:
        return listings.survey(self.tenant, rows)

    def prepare(self, order: Order) -> Ticket:
        return tickets.host_ticket(self.tenant, order)

    def launch(self, ticket: Ticket) -> Machine:
        return machines.launch(self.tenant, ticket)

    def find(self, ticket: Ticket) -> Machine | None:
        return machines.find(self.tenant, ticket)

    def terminate(self, ticket: Ticket) -> Machine | None:
        return machines.terminate(self.tenant, ticket)

    def inventory(self) -> Inventory:
        return inventory.take_inventory(self.tenant)

    def remove(self, resource: Resource) -> None:
        inventory.remove(self.tenant, resource)
