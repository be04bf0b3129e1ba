from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from uuid import UUID

from backends.aws import (
    balancer_setup,
    balancers,
    certificates,
    checks,
    diagnosis,
    inventory,
    listings,
    machines,
    placement,
    reservations,
    tickets,
    volumes,
)
from backends.aws.api import Api
from backends.aws.config import AwsConfig
from backends.aws.instance_types import can_be_clustered
from backends.aws.regions import home_region
from backends.aws.tags import check_tags
from backends.capabilities import (
    AttachedVolumes,
    BalancerOrder,
    Balancers,
    Disk,
    DiskOrder,
    GatewayOrder,
    Gateways,
    PlacementGroups,
    Reservations,
)
from backends.offers import Offer, PriceRow
from backends.protocol import (
    Backend,
    Finding,
    Inventory,
    Json,
    Machine,
    Order,
    Reservation,
    Resource,
    Survey,
    Ticket,
)


class AwsBackend(Backend[AwsConfig], AttachedVolumes, PlacementGroups, Reservations, Gateways, Balancers):
    CONFIG = AwsConfig
    READ_LAG = timedelta(minutes=5)  # AWS promises no bound. Its guides speak of up to five minutes.
    CAN_FORCE_DETACH = True

    def __init__(self, config: AwsConfig, server_id: UUID) -> None:
        super().__init__(config, server_id)
        self._api = Api(config)

    def warm_up(self) -> None:
        self._api.warm_up(home_region(self.config))

    def check(self) -> str:
        return checks.check(self._api)

    def diagnose(self) -> Iterator[Finding]:
        return diagnosis.diagnose(self._api, self.server_id)

    def check_tags(self, tags: Mapping[str, str]) -> None:
        check_tags({**(self.config.tags or {}), **tags})

    def survey(self, rows: Iterable[PriceRow]) -> Survey:
        return listings.survey(self._api, rows)

    def prepare(self, order: Order) -> Ticket:
        tags = self._tags_for(order.token, order.name, order.tags)
        return tickets.host_ticket(self._api, self.server_id, order, tags)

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
        return tickets.gateway_ticket(
            self._api, self.server_id, order, self._tags_for(token, name, order.tags)
        )

    def launch(self, ticket: Ticket) -> Machine:
        return machines.launch(self._api, self.server_id, ticket)

    def find(self, ticket: Ticket) -> Machine | None:
        return machines.find(self._api, self.server_id, ticket)

    def complete(self, ticket: Ticket, machine: Machine) -> Machine:
        return machines.complete(self._api, self.server_id, ticket, machine)

    def terminate(self, ticket: Ticket) -> Machine | None:
        return machines.terminate(self._api, self.server_id, ticket)

    def inventory(self) -> Inventory:
        return inventory.take_inventory(self._api, self.server_id)

    def remove(self, resource: Resource) -> None:
        inventory.remove(self._api, self.server_id, resource)

    def volume_zones(self, region: str) -> Sequence[str]:
        return volumes.volume_zones(self._api, region)

    def create_volume(self, order: DiskOrder) -> Disk:
        # The token alone is not enough: the backend's tags may have changed since the first call.
        found = self.find_volume(order.region, token=order.token)
        return found or volumes.create_volume(
            self._api, order, self._tags_for(order.token, order.name, order.tags)
        )

    def find_volume(
        self, region: str, *, disk_id: str | None = None, token: UUID | None = None
    ) -> Disk | None:
        if disk_id is not None:
            return volumes.find_by_id(self._api, region, disk_id)
        assert token is not None
        return volumes.find_by_token(self._api, self.server_id, region, token)

    def delete_volume(self, disk: Disk) -> None:
        volumes.delete_volume(self._api, self.server_id, disk)

    def attach_volume(self, disk: Disk, machine_id: str) -> None:
        volumes.attach_volume(self._api, disk, machine_id)

    def detach_volume(self, disk: Disk, machine_id: str, *, force: bool) -> None:
        volumes.detach_volume(self._api, disk, machine_id, force=force)

    def fabrics_of(self, offer: Offer, details: Json, reservation: Reservation | None) -> Sequence[str]:
        is_placed = reservation and reservations.is_placed(reservation)
        return [""] if can_be_clustered(offer.instance_type) and not is_placed else []

    def create_placement_group(self, region: str, fabric: str, name: str, token: UUID) -> None:
        placement.create_group(self._api, region, name, self._tags_for(token, name, {}))

    def delete_placement_group(self, region: str, name: str) -> None:
        placement.delete_group(self._api, region, name)

    def find_reservations(self, name: str) -> Sequence[Reservation]:
        return reservations.find_reservations(self._api, name)

    def check_certificate(self, region: str, certificate: str, domain: str | None) -> None:
        certificates.check_certificate(self._api, region, certificate, domain)

    def provide_balancer(self, order: BalancerOrder, machine: Ticket) -> str | None:
        tags = self._tags_for(order.token, balancers.name_for(self.server_id, order.token), order.tags)
        return balancer_setup.provide_balancer(self._api, self.server_id, order, machine, tags)

    def delete_balancer(self, region: str, token: UUID) -> bool:
        name = balancers.name_for(self.server_id, token)
        return balancers.delete_balancer(self._api, self.server_id, region, name)

    def _tags_for(self, token: UUID, name: str, tags: Mapping[str, str]) -> dict[str, str]:
        return {"Name": name, **(self.config.tags or {}), **tags, **self.ownership_tags(token)}
