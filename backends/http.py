"""JSON over HTTP, for providers that need no SDK. It repeats nothing, and follows no redirect."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from ssl import SSLCertVerificationError
from typing import Any
from urllib.parse import unquote, urlencode, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3.exceptions import ConnectTimeoutError, HTTPError, ProxyError

from backends.errors import BackendError, Fatal, Throttled, Unsure
from backends.protocol import CALL_TIMEOUT

MAX_TEXT_LENGTH = 300
MAX_ANSWER_BYTES = 64 * 2**20  # A project's admin chooses a cluster's address, and so what answers.


@dataclass(frozen=True)
class Answer:
    status: int
    data: bytes
    headers: Mapping[str, str] = field(default_factory=dict)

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
        self._pool = _through(proxy, **options) if proxy else urllib3.PoolManager(**options)

    def call(self, method: str, path: str, body: object = None, **query: object) -> Answer:
        """Raises a `BackendError` for a 429, a 5xx and no answer. Other statuses are the caller's."""
        url = self._url + path + (f"?{urlencode(query)}" if query else "")
        try:
            response = self._pool.request(
                method, url, json=body, headers=self._headers, redirect=False, preload_content=False
            )
            data = response.read(MAX_ANSWER_BYTES + 1)
        except HTTPError as error:
            raise self._failure(error) from None
        if len(data) > MAX_ANSWER_BYTES:
            response.close()
            raise Unsure(f"{self._provider} sent an answer of over {MAX_ANSWER_BYTES:,} bytes.")
        answer = Answer(response.status, data, response.headers)
        if answer.status == 429:
            seconds = response.headers.get("Retry-After", "")
            pause = timedelta(seconds=min(int(seconds), 300) if seconds.isdecimal() else 2)
            raise Throttled(f"{self._provider} is throttling this account.", retry_after=pause)
        if answer.status >= 500:
            raise Unsure(f"{self._provider} answered {answer.status}: {answer.text}")
        return answer

    def _failure(self, error: HTTPError) -> BackendError:
        # urllib3 also blames a proxy for a connection that breaks after the request has been sent.
        cause = error.original_error if isinstance(error, ProxyError) else error
        if isinstance(cause, ConnectTimeoutError):  # A refused connection is one too.
            who = self._provider if cause is error else f"The proxy for {self._provider}"
            return Fatal(f"{who} cannot be reached: {cause.__cause__ or type(cause).__name__}.")
        if str(cause).startswith("Tunnel connection failed"):
            return Fatal(f"The proxy does not lead to {self._provider}. {cause}.")
        if isinstance(doubt := next(iter(cause.args), None), SSLCertVerificationError):
            return Fatal(f"The certificate of {self._provider} is not trusted: {doubt.verify_message}.")
        return Unsure(f"{self._provider} gave no answer ({type(cause).__name__}).")


def _through(proxy: str, **options: Any) -> urllib3.ProxyManager:
    """As curl reads it: the scheme is optional, and it may hold a login, which no message may show."""
    try:
        parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        login, _, address = parts.netloc.rpartition("@")
        headers = urllib3.make_headers(proxy_basic_auth=unquote(login) or None)
        return urllib3.ProxyManager(f"{parts.scheme}://{address}", proxy_headers=headers, **options)
    except ValueError:
        raise Fatal("The server's proxy is no `http` or `https` URL. Fix `HTTPS_PROXY`.") from None
