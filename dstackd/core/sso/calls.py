"""HTTP to the provider. Strangers can set these calls off, so they are bounded in time, size and number."""

import http.client
import json
import re
import threading
import urllib.error
import urllib.request
from concurrent.futures import Future
from functools import cache
from typing import Any
from urllib.parse import urlencode

from django.conf import settings

from dstackd.core.errors import Refused

TIME_LIMIT_SECONDS = 10.0
MAX_ANSWER_BYTES = 2**20


@cache
def _turns() -> threading.BoundedSemaphore:
    return threading.BoundedSemaphore(max(settings.WEB_THREADS // 2, 1))


class ProviderError(Refused):
    def __init__(self, problem: str) -> None:
        super().__init__(f"Single sign-on failed: the provider {problem}.")


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """One could take the client's secret elsewhere, or leave TLS."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def fetch(url: str, *, form: dict[str, str] | None = None, authorization: str = "") -> dict[str, Any]:
    """GET a JSON object, or POST `form` for one."""
    turns = _turns()
    if not turns.acquire(blocking=False):
        raise ProviderError("is still busy with other sign-ins. Try again")
    answer: Future[dict[str, Any]] = Future()

    def call() -> None:
        try:
            answer.set_result(_exchange(url, form, authorization))
        except ProviderError as error:
            answer.set_exception(error)
        finally:
            turns.release()

    # A socket's own limit covers neither the name's look-up nor an answer that trickles.
    caller = threading.Thread(target=call, name="sso", daemon=True)
    caller.start()
    caller.join(TIME_LIMIT_SECONDS)
    if not answer.done():
        raise _too_slow(url)
    return answer.result()


def error_code(text: object) -> str:
    """OAuth's `error`, if it looks like one. Free text might echo a secret, or be a stranger's."""
    return text if isinstance(text, str) and re.fullmatch(r"[a-z_]{1,40}", text) else "an error"


def _exchange(url: str, form: dict[str, str] | None, authorization: str) -> dict[str, Any]:
    headers = {"Accept": "application/json", "User-Agent": "dstackd"}
    headers |= {"Authorization": authorization} if authorization else {}
    try:
        request = urllib.request.Request(url, urlencode(form).encode() if form else None, headers)
        try:
            response = urllib.request.build_opener(_NoRedirects).open(request, timeout=TIME_LIMIT_SECONDS)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            status, document = response.status, _parse(response.read(MAX_ANSWER_BYTES))
    except OSError as error:
        if isinstance(reason := getattr(error, "reason", error), TimeoutError):
            raise _too_slow(url) from None
        raise ProviderError(f"cannot be reached at {url} ({reason})") from None
    except (http.client.HTTPException, ValueError):
        raise ProviderError(f"cannot be spoken to in HTTP at {url}") from None
    if status != 200:
        raise ProviderError(f"answered {status} at {url}, with {error_code((document or {}).get('error'))}")
    if document is None:
        raise ProviderError(f"sent no JSON object at {url}")
    return document


def _too_slow(url: str) -> ProviderError:
    return ProviderError(f"did not answer at {url} within {TIME_LIMIT_SECONDS:g} s")


def _parse(body: bytes) -> dict[str, Any] | None:
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        return None
    return document if isinstance(document, dict) else None
