"""Runpod's REST API v2: its refusals, its pages and its streams."""

import re
import time
from contextlib import closing, suppress
from datetime import timedelta
from hashlib import sha256
from typing import Any
from urllib.parse import urlencode
from uuid import UUID

from django.conf import settings
from urllib3 import Timeout
from urllib3.exceptions import HTTPError

from backends.errors import (
    BackendError,
    Fatal,
    NoBalance,
    NoCapacity,
    NotAllowed,
    OutOfTurn,
    OverQuota,
    Unsure,
)
from backends.http import MAX_TEXT_LENGTH, Answer, JsonApi
from backends.pacing import RateLimit
from backends.protocol import CALL_TIMEOUT, Json
from backends.runpod.allowance import Allowance

ENDPOINT = "https://api.runpod.io/v2"
PAGE_SIZE = 250  # Each pod comes with its script, twice, and Runpod refuses an answer that is too large.
MAX_PAGES = 400
LISTENING_SECONDS = 1.5
MAX_STREAM_BYTES = 2**18
# An account has about 180 calls a minute, and a look takes three. The rest is for launches and their ends.
LOOKS = RateLimit(burst=50, per_second=0.6)
LAST_LOOKS = RateLimit(burst=3, per_second=1 / 60)  # With no calls to spare, at pods that are billed already.
LONGEST_HOLD = timedelta(minutes=1)

NO_BALANCE = "The Runpod account's balance is too low. Add credit in Runpod's console."
FEW_CALLS = (
    "The Runpod account has few API calls left for the hour or the day. They are kept for ending pods."
)

# Runpod tells these causes apart by words alone.
_NO_SCOPE = re.compile(r"key does not grant", re.IGNORECASE)
_NO_MONEY = re.compile(r"balance|add funds", re.IGNORECASE)
_OVER_LIMIT = re.compile(r"spend\w* (rate )?limit|quota|concurren", re.IGNORECASE)
_SOLD_OUT = re.compile(
    r"instances? (\w+ )?available|capacity|not have the resources|insufficient resources|not be placed",
    re.IGNORECASE,
)


class RunpodApi(JsonApi):
    def __init__(self, key: str) -> None:
        super().__init__("Runpod", settings.RUNPOD_ENDPOINT or ENDPOINT, {"Authorization": f"Bearer {key}"})
        self._key = key
        self._allowance = Allowance()

    def call(self, method: str, path: str, body: object = None, **query: object) -> Answer:
        answer = super().call(method, path, body, **query)
        self._allowance.note(answer.headers)
        return answer

    def require_spare_calls(self) -> None:
        if wait := self._allowance.wait:
            raise OutOfTurn(FEW_CALLS, retry_after=wait)

    def pace_launch(self) -> None:
        """A pod that is hardly looked at would be billed for nothing."""
        if self._allowance.wait > LONGEST_HOLD:
            raise OverQuota(FEW_CALLS)

    def pace_look(self, token: UUID) -> None:
        bucket = f"runpod:{sha256(self._key.encode()).hexdigest()[:16]}"
        if self._allowance.wait > LONGEST_HOLD:
            LAST_LOOKS.wait_for_turn(f"{bucket}:last", holder=token)
        else:
            self.require_spare_calls()
            LOOKS.wait_for_turn(bucket, holder=token)

    def get(self, path: str, **query: object) -> Json:
        return self._content(self.call("GET", path, **query))

    def find(self, path: str) -> Json | None:
        answer = self.call("GET", path)
        return None if answer.status == 404 else self._content(answer)

    def every(self, path: str, key: str, **query: object) -> list[Json]:
        """All pages, the oldest thing first."""
        found: list[Json] = []
        for _ in range(MAX_PAGES):
            page = self.get(path, limit=PAGE_SIZE, **query)
            found += page[key]
            if not page["pagination"]["hasNextPage"]:
                return found[::-1]
            query["cursor"] = page["pagination"]["nextCursor"]
        raise Unsure(f"Runpod's list of {key} does not end.")

    def create(self, path: str, body: Json) -> Json:
        return self._content(self.call("POST", path, body))

    def rent(self, path: str, body: Json) -> Json:
        """Create a pod or a cluster, whose refusal may concern only the offer."""
        answer = self.call("POST", path, body)
        words = self._words(answer)
        if answer.status == 400 and _SOLD_OUT.search(words):
            raise NoCapacity(f"Runpod has no such machine for now: {words}")
        if answer.status == 400 and _OVER_LIMIT.search(words):
            raise OverQuota(f"The Runpod account is at a limit: {words}")
        if answer.status == 403 and not _NO_SCOPE.search(words):
            raise OverQuota(f"The Runpod account may not use this pool of machines: {words}")
        return self._content(answer)

    def delete(self, path: str) -> None:
        answer = self.call("DELETE", path)
        # Of a registry login that is gone, Runpod says so with a 400.
        is_gone = answer.status == 404 or (answer.status == 400 and "auth not found" in self._words(answer))
        if not (is_gone or answer.status in (200, 204)):
            raise self._refusal(answer)

    def may_change(self, path: str) -> bool:
        """Runpod lists no key's scopes, but tries them before it looks for what is to be deleted."""
        answer = self.call("DELETE", f"{path}/dstackd-check")
        return not (answer.status == 403 and _NO_SCOPE.search(self._words(answer)))

    def listen(self, path: str, **query: object) -> list[Any]:
        """The first events of a stream that never ends. A stream that cannot be had has none."""
        url, heard = f"{self._url}{path}?{urlencode(query)}", b""
        timeout = Timeout(connect=CALL_TIMEOUT.total_seconds(), read=LISTENING_SECONDS)
        with suppress(HTTPError):
            stream = self._pool.request(
                "GET", url, headers=self._headers, timeout=timeout, redirect=False, preload_content=False
            )
            until = time.monotonic() + LISTENING_SECONDS
            with closing(stream):
                while time.monotonic() < until and len(heard) < MAX_STREAM_BYTES:
                    if not (more := stream.read1(MAX_STREAM_BYTES)):
                        break
                    heard += more
            stream.release_conn()
        return [Answer(200, data).json for data in re.findall(rb"^data:(.*)\n", heard, re.MULTILINE)]

    def _content(self, answer: Answer) -> Json:
        if not 200 <= answer.status < 300:
            raise self._refusal(answer)
        if not isinstance(content := answer.json, dict):
            raise Unsure(f"Runpod's answer is no JSON object: {self._words(answer)}")
        return content

    def _refusal(self, answer: Answer) -> BackendError:
        words = self._words(answer)
        if answer.status == 401:
            return NotAllowed(f"Runpod refuses the API key, which is wrong, revoked or expired: {words}")
        if answer.status == 403:
            return NotAllowed(f"The Runpod API key lacks a permission: {words}")
        if answer.status == 402 or (answer.status == 400 and _NO_MONEY.search(words)):
            return NoBalance(f"{NO_BALANCE} It says: {words}")
        return Fatal(f"Runpod answered {answer.status}: {words}")

    def _words(self, answer: Answer) -> str:
        problem, text = answer.json, answer.data.decode(errors="replace")
        if isinstance(problem, dict) and "detail" in problem:
            text = " ".join(map(str, [problem["detail"], *(problem.get("errors") or ())]))
        return " ".join(text.replace(self._key, "(hidden)").split())[:MAX_TEXT_LENGTH]
