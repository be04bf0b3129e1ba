"""Runpod rents containers: pods, and instant clusters of them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from uuid import UUID

from backends.capabilities import ComputeGroups, Disk, DiskOrder, Volumes
from backends.offers import PriceRow
from backends.protocol import Backend, Finding, Inventory, Machine, Order, Resource, Survey, Ticket
from backends.runpod import diagnosis, inventory, listings, machines, tickets, volumes
from backends.runpod.api import RunpodApi
from backends.runpod.config import RunpodConfig


class RunpodBackend(Backend[RunpodConfig], Volumes, ComputeGroups):
    CONFIG = RunpodConfig
    HAS_LIVE_OFFERS = True
    HAS_IDEMPOTENCY_KEY = False
    READ_LAG = timedelta(seconds=30)  # A guess: Runpod states no bound.
    LEAST_BOOT_TIME_LIMIT = timedelta(minutes=20)  # The image is pulled within it.
    SURVEY_EVERY = timedelta(minutes=2)

    def __init__(self, config: RunpodConfig, server_id: UUID) -> None:
        super().__init__(config, server_id)
        self._api = RunpodApi(config.creds.api_key)

    def check(self) -> str:
        return diagnosis.check(self._api, self.config)

    def diagnose(self) -> Iterator[Finding]:
        return diagnosis.diagnose(self._api, self.config)

    def check_tags(self, tags: Mapping[str, str]) -> None:
        """None is sent, so that a run with tags for its other backends can come here too."""

    def survey(self, rows: Iterable[PriceRow]) -> Survey:
        return listings.survey(self._api, self.config, rows)

    def prepare(self, order: Order) -> Ticket:
        self._api.pace_launch()
        return tickets.pod_ticket(self._api, self.ownership_name(order.token), order)

    def prepare_group(self, order: Order, size: int) -> Ticket:
        self._api.pace_launch()
        return tickets.cluster_ticket(self.ownership_name(order.token), order, size)

    def launch(self, ticket: Ticket) -> Machine:
        return machines.launch(self._api, ticket)

    def find(self, ticket: Ticket) -> Machine | None:
        return machines.find(self._api, ticket)

    def find_members(self, ticket: Ticket) -> Sequence[Machine]:
        return machines.find_members(self._api, ticket)

    def terminate(self, ticket: Ticket) -> Machine | None:
        return machines.terminate(self._api, ticket)

    def inventory(self) -> Inventory:
        return inventory.take_inventory(self._api, self.token_in)

    def remove(self, resource: Resource) -> None:
        inventory.remove(self._api, resource)

    def volume_region(self, name: str) -> str:
        return name.upper()

    def volume_zones(self, region: str) -> Sequence[str]:
        return volumes.zones(self._api, region)

    def create_volume(self, order: DiskOrder) -> Disk:
        return volumes.create(self._api, self.ownership_name(order.token), order)

    def find_volume(
        self, region: str, *, disk_id: str | None = None, token: UUID | None = None
    ) -> Disk | None:
        name = self.ownership_name(token) if token else None
        return volumes.find(self._api, region, disk_id=disk_id, name=name)

    def delete_volume(self, disk: Disk) -> None:
        self._api.delete(f"/network-volumes/{disk.id}")
