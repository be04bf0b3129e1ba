"""Vast.ai, a marketplace where hosts let containers on their GPUs."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from functools import partial
from uuid import UUID

from backends.capabilities import Searches
from backends.errors import BackendError, NoBalance
from backends.memo import Memo
from backends.needs import Found, Need
from backends.offers import Availability, PriceRow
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
from backends.vastai import diagnosis, inventory, machines, tickets
from backends.vastai.api import VastApi, patiently
from backends.vastai.config import VastConfig
from backends.vastai.listings import listings_of
from backends.vastai.sampling import take_sample
from backends.vastai.searching import search_for

SAMPLE_GOOD_FOR = timedelta(hours=3)


class VastBackend(Backend[VastConfig], Searches):
    CONFIG = VastConfig
    IN_CATALOGUE = False
    HAS_LIVE_OFFERS = True
    HAS_IDEMPOTENCY_KEY = False
    READ_LAG = timedelta(seconds=20)
    LEAST_BOOT_TIME_LIMIT = timedelta(minutes=20)  # It includes the pull, over a host's own connection.
    SURVEY_EVERY = timedelta(minutes=1)

    def __init__(self, config: VastConfig, server_id: UUID) -> None:
        super().__init__(config, server_id)
        self._api = VastApi(config.creds.api_key)
        self._while_empty = Memo(timedelta(hours=6))
        self._lately = Memo(timedelta(seconds=10))

    def check(self) -> str:
        return diagnosis.check(self._api, self.config)

    def diagnose(self) -> Iterator[Finding]:
        return diagnosis.diagnose(self._api, self.config)

    def check_tags(self, tags: Mapping[str, str]) -> None:
        """Vast.ai has no tags. They are dropped, so that a run with tags may still land here."""

    def survey(self, rows: Iterable[PriceRow]) -> Survey:
        search = partial(take_sample, self._api, self.config)
        if not diagnosis.is_empty(patiently(self._api.user)):
            return Survey(listings_of(search(), Availability.AVAILABLE), good_for=SAMPLE_GOOD_FOR)
        try:  # Old offers will do for show. That spares the quota, so a payment can be looked for soon.
            return Survey(listings_of(self._while_empty.get("sample", search), Availability.NO_BALANCE))
        except BackendError:
            raise NoBalance(diagnosis.NO_CREDIT) from None

    def search(self, need: Need) -> Found:
        if diagnosis.is_empty(self._lately.get("user", partial(patiently, self._api.user))):
            raise NoBalance(diagnosis.NO_CREDIT)
        return search_for(self._api, self.config, need)

    def prepare(self, order: Order) -> Ticket:
        return tickets.container_ticket(self._api, order, self.ownership_name(order.token))

    def launch(self, ticket: Ticket) -> Machine:
        return machines.launch(self._api, ticket)

    def find(self, ticket: Ticket) -> Machine | None:
        return machines.find(self._api, ticket)

    def terminate(self, ticket: Ticket) -> Machine | None:
        return machines.terminate(self._api, ticket)

    def inventory(self) -> Inventory:
        return inventory.take_inventory(self._api, self.token_in)

    def remove(self, resource: Resource) -> None:
        inventory.remove(self._api, resource)
