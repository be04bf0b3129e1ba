"""JSON over HTTP, for providers that need no SDK. It repeats nothing, and follows no redirect."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from ssl import SSLCertVerificationError
from typing import Any
from urllib.parse import urlencode, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3.exceptions import ConnectTimeoutError, HTTPError, ProxyError

from backends.errors import Fatal, Throttled, Unsure
from backends.protocol import CALL_TIMEOUT

MAX_TEXT_LENGTH = 300


@dataclass(frozen=True)
class Answer:
    status: int
    data: bytes

    @property
    def json(self) -> Any:
        """None if it is no JSON, as a proxy's page is not."""
        with suppress(ValueError):
            return json.loads(self.data)
        return None

    @property
    def text(self) -> str:
        return " ".join(self.data[:MAX_TEXT_LENGTH].decode(errors="replace").split())


class JsonApi:
    def __init__(self, provider: str, url: str, headers: Mapping[str, str], **tls: Any) -> None:
        """`tls` goes to urllib3's pool."""
        self._provider, self._url, self._headers = provider, url.rstrip("/"), dict(headers)
        parts = urlsplit(url)
        proxy = None if proxy_bypass(parts.hostname or "") else getproxies().get(parts.scheme)
        options = {"maxsize": 16, "retries": False, "timeout": CALL_TIMEOUT.total_seconds(), **tls}
        self._pool = urllib3.ProxyManager(proxy, **options) if proxy else urllib3.PoolManager(**options)

    def call(self, method: str, path: str, body: object = None, **query: object) -> Answer:
        """Raises a `BackendError` for a 429, a 5xx and no answer. Other statuses are the caller's."""
        url = self._url + path + (f"?{urlencode(query)}" if query else "")
        try:
            response = self._pool.request(method, url, json=body, headers=self._headers)
        except (ConnectTimeoutError, ProxyError) as error:  # A refused connection is one of the first.
            raise Fatal(
                f"{self._provider} cannot be reached: {error.__cause__ or type(error).__name__}."
            ) from None
        except HTTPError as error:
            if isinstance(cause := next(iter(error.args), None), SSLCertVerificationError):
                why = cause.verify_message
                raise Fatal(f"The certificate of {self._provider} is not trusted: {why}.") from None
            raise Unsure(f"{self._provider} gave no answer ({type(error).__name__}).") from None
        answer = Answer(response.status, response.data)
        if answer.status == 429:
            seconds = response.headers.get("Retry-After", "")
            pause = timedelta(seconds=min(int(seconds), 300) if seconds.isdecimal() else 2)
            raise Throttled(f"{self._provider} is throttling this account.", retry_after=pause)
        if answer.status >= 500:
            raise Unsure(f"{self._provider} answered {answer.status}: {answer.text}")
        return answer
