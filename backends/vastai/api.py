"""The calls to Vast.ai. Every path ends in a slash: without it, the answer is a redirect."""

import hashlib
import json
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import timedelta
from enum import Enum, auto
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urljoin
from uuid import UUID, uuid4

from django.conf import settings

from backends.errors import BackendError, Fatal, Missing, OutOfTurn, Throttled, Unsure
from backends.http import Answer, JsonApi
from backends.pacing import RateLimit
from backends.protocol import Json
from backends.vastai.failures import SearchesSpent, printable, refusal

T = TypeVar("T")

DEFAULT_ENDPOINT = "https://console.vast.ai/api"
OFFER_ID = "ask_contract_id"  # In a search. One by `id` finds nothing, whatever the specification says.
PAGE_SIZE = 25
LONGEST_QUEUE = timedelta(seconds=15)
DAY_SECONDS = 24 * 3600
LOG_TRIES, LOG_PAUSE_SECONDS = 10, 0.3


class Endpoint(Enum):
    """Its method, its path, and the permission that a key needs for it."""

    USER = "GET", "/v0/users/current/", "user_read"
    SEARCH = "POST", "/v0/bundles/", "misc"
    RENT = "PUT", "/v0/asks/{}/", "instance_write"
    LIST = "GET", "/v1/instances/", "instance_read"
    LOGS = "PUT", "/v0/instances/request_logs/{}/", "instance_read"
    DESTROY = "DELETE", "/v0/instances/{}/", "instance_write"


class Ration(Enum):
    """Shares of the 20,000 rows that an account's searches may return in a day. Launches have the rest."""

    SAMPLES = auto()  # Of up to 160 rows each.
    SEARCHES = auto()  # Of up to 16.


LIMITS = {
    Endpoint.USER: RateLimit(burst=1, per_second=1),
    Endpoint.SEARCH: RateLimit(burst=10, per_second=10 / 60),
    Endpoint.RENT: RateLimit(burst=1, per_second=1 / 4.5),
    Endpoint.LIST: RateLimit(burst=1, per_second=1),
    Endpoint.LOGS: RateLimit(burst=1, per_second=1),
    Endpoint.DESTROY: RateLimit(burst=1, per_second=1 / 3),
    Ration.SAMPLES: RateLimit(burst=10, per_second=16 / DAY_SECONDS),
    Ration.SEARCHES: RateLimit(burst=100, per_second=800 / DAY_SECONDS),
}


def patiently(call: Callable[[], T]) -> T:
    """Wait for the turn of one call among several, since giving up would waste the earlier ones."""
    give_up_at = time.monotonic() + LONGEST_QUEUE.total_seconds()
    while True:
        try:
            return call()
        except OutOfTurn as error:
            if time.monotonic() + (pause := error.retry_after.total_seconds()) > give_up_at:
                raise
            time.sleep(pause)


class VastApi:
    def __init__(self, key: str) -> None:
        self._key = key
        self._url = settings.VASTAI_ENDPOINT or DEFAULT_ENDPOINT
        self._http = JsonApi("Vast.ai", self._url, {"Authorization": f"Bearer {key}"})
        self._bucket = f"vastai:{hashlib.sha256(key.encode()).hexdigest()[:16]}"

    def user(self) -> Json:
        return self._call(Endpoint.USER, "id")

    def search(self, query: Json) -> list[Json]:
        """Each row that it returns counts against the account's daily quota."""
        try:
            offers: list[Json] = self._call(Endpoint.SEARCH, "offers", body=query)["offers"]
        except Throttled as error:
            if isinstance(error, OutOfTurn) or error.retry_after <= timedelta(minutes=1):
                raise
            raise SearchesSpent(
                "The account's daily quota of search results is spent, until 00:00 UTC.",
                retry_after=error.retry_after,
            ) from None
        return offers

    def search_patiently(self, query: Json) -> list[Json]:
        return patiently(partial(self.search, query))

    def draw(self, ration: Ration) -> None:
        try:
            LIMITS[ration].wait_for_turn(f"{self._bucket}:{ration.name}")
        except OutOfTurn as error:
            raise SearchesSpent(
                "Searches are held back, so that the account's daily quota of results lasts.",
                retry_after=error.retry_after,
            ) from None

    def rent(
        self, offer_id: str, body: Json, *, holder: UUID | None = None, secrets: Collection[str] = ()
    ) -> tuple[str, bool]:
        """Return the new instance's id, and whether it is to start. One whose bid has lost is not."""
        answer = self._send(Endpoint.RENT, offer_id, body=body, holder=holder, secrets=secrets)
        made = self._read(Endpoint.RENT, answer, "new_contract", secrets)
        return str(made["new_contract"]), answer.status == 200 and made.get("success") is not False

    def instances(self, label: str | None = None, *, holder: UUID | None = None) -> list[Json]:
        """Oldest first. Only a `holder` is sent away while it is not its turn."""
        place = holder or uuid4()  # Without one in the queue, it would wait until no instance is starting.
        query = {
            "select_filters": json.dumps({"label": {"eq": label}} if label else {}),
            "order_by": json.dumps([{"col": "id", "dir": "asc"}]),
            "limit": PAGE_SIZE,
        }

        def turn_page() -> Json:
            return self._call(Endpoint.LIST, "instances", holder=place, query=query)

        page = turn_page() if holder else patiently(turn_page)
        rows: list[Json] = page["instances"]
        while page.get("next_token"):
            if page["next_token"] == query.get("after_token"):
                raise Unsure("Vast.ai's list of instances does not end.")
            query["after_token"] = page["next_token"]
            page = patiently(turn_page)
            rows += page["instances"]
        return rows

    def destroy(self, instance_id: str) -> None:
        with suppress(Missing):
            answer = self._send(Endpoint.DESTROY, instance_id, body={})
            if not self._read(Endpoint.DESTROY, answer, "success")["success"]:
                raise self._refusal(Endpoint.DESTROY, answer)

    def log_tail(self, instance_id: str) -> str:
        """The host uploads it on request, to an address that must not get the key. Empty if it is late."""
        url = self._call(Endpoint.LOGS, "result_url", instance_id, body={"tail": "20"})["result_url"]
        if not url.startswith(("https://", urljoin(self._url, "/"))):
            raise Fatal("Vast.ai has put the log at an address that is not HTTPS.")
        place, _, name = url.rpartition("/")
        store = JsonApi("Vast.ai's log store", place, {})
        for _ in range(LOG_TRIES):
            if (answer := store.call("GET", f"/{name}")).status == 200:
                return answer.data.decode(errors="replace").strip()
            time.sleep(LOG_PAUSE_SECONDS)
        return ""

    def _call(self, endpoint: Endpoint, field: str, subject: str = "", **options: Any) -> Json:
        return self._read(endpoint, self._send(endpoint, subject, **options), field)

    def _send(
        self,
        endpoint: Endpoint,
        subject: str,
        *,
        body: Json | None = None,
        query: Json | None = None,
        holder: UUID | None = None,
        secrets: Collection[str] = (),
    ) -> Answer:
        LIMITS[endpoint].wait_for_turn(f"{self._bucket}:{endpoint.name}", holder=holder)
        method, path, _ = endpoint.value
        try:
            return self._http.call(method, path.format(subject), body, **query or {})
        except Unsure as error:  # Its text is cut short, so half a secret could get past a search for it.
            words = "Vast.ai gave no clear answer." if secrets else printable(str(error), [self._key])
            raise Unsure(words) from None

    def _read(self, endpoint: Endpoint, answer: Answer, field: str, secrets: Collection[str] = ()) -> Json:
        """An answer without the field is a refusal, and never an empty list."""
        if not isinstance(body := answer.json, dict) or body.get(field) is None:
            raise self._refusal(endpoint, answer, secrets)
        return body

    def _refusal(self, endpoint: Endpoint, answer: Answer, secrets: Collection[str] = ()) -> BackendError:
        return refusal(answer, permission=endpoint.value[2], secrets=[self._key, *secrets])
