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
    Json,
    Machine,
    Order,
    Resource,
    ResourceKind,
    Survey,
    Ticket,
)
from backends.vastai import diagnosis, machines
from backends.vastai.api import VastApi, patiently
from backends.vastai.config import VastConfig
from backends.vastai.listings import listings_of
from backends.vastai.names import region_of
from backends.vastai.sampling import take_sample
from backends.vastai.searching import search_for
from backends.vastai.states import is_stopped
from backends.vastai.tickets import make_ticket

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
        return make_ticket(self._api, order, self.ownership_name(order.token))

    def launch(self, ticket: Ticket) -> Machine:
        return machines.launch(self._api, ticket)

    def find(self, ticket: Ticket) -> Machine | None:
        return machines.find(self._api, ticket)

    def terminate(self, ticket: Ticket) -> Machine | None:
        return machines.terminate(self._api, ticket)

    def inventory(self) -> Inventory:
        tokens = ((row, self.token_in(row.get("label") or "")) for row in self._api.instances())
        return Inventory([_resource(row, token) for row, token in tokens if token])

    def remove(self, resource: Resource) -> None:
        patiently(partial(self._api.destroy, resource.id))


def _resource(row: Json, token: UUID) -> Resource:
    return Resource(
        ResourceKind.MACHINE,
        str(row["id"]),
        region_of(row),
        None,
        token,
        spot=bool(row.get("is_bid")),
        is_stopped=is_stopped(row),
        price=row.get("storage_total_cost" if is_stopped(row) else "dph_total"),
    )
