"""One request through Google's SDK. Importing this module takes seconds, so `api.py` puts it off."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import requests
from google.api_core.exceptions import GoogleAPICallError, from_http_response
from google.auth.transport.requests import AuthorizedSession
from google.cloud import compute_v1
from google.protobuf.json_format import ParseError
from urllib3.exceptions import ConnectTimeoutError, ProxyError

from backends.errors import BackendError, Fatal, Unsure
from backends.gcp.config import DefaultCreds, ServiceAccountCreds
from backends.gcp.credentials import Bearer
from backends.gcp.failures import refusal
from backends.protocol import CALL_TIMEOUT, Json

COMPUTE = "https://compute.googleapis.com"
RESOURCE_MANAGER = "https://cloudresourcemanager.googleapis.com"


class Sdk:
    def __init__(self, creds: DefaultCreds | ServiceAccountCreds, endpoint: str | None) -> None:
        self._bearer = Bearer(creds)
        self._endpoint = endpoint and endpoint.rstrip("/")
        # A client keeps only ten connections, so each call borrows a client of its own.
        self._idle: defaultdict[str, list[Any]] = defaultdict(list)

    def call(self, service: str, method: str, request: Json) -> Any:
        with self._borrowed(service) as client, _typed_errors(self._endpoint or COMPUTE):
            return getattr(client, method)(request, retry=None, timeout=CALL_TIMEOUT.total_seconds())

    def warm_up(self, services: Sequence[str]) -> None:
        for service in services:
            with self._borrowed(service):
                pass

    @contextmanager
    def _borrowed(self, service: str) -> Iterator[Any]:
        try:
            client = self._idle[service].pop()
        except IndexError:
            make = getattr(compute_v1, f"{service}Client")
            client = make(
                credentials=self._bearer, client_options={"api_endpoint": self._endpoint or COMPUTE}
            )
        try:
            yield client
        finally:
            self._idle[service].append(client)

    def granted(self, project: str, permissions: Sequence[str]) -> list[str]:
        """Compute Engine answers this only for resources that exist, so ask Resource Manager."""
        endpoint = self._endpoint or RESOURCE_MANAGER
        with _typed_errors(endpoint), AuthorizedSession(self._bearer) as session:
            response = session.post(
                f"{endpoint}/v1/projects/{project}:testIamPermissions",
                json={"permissions": list(permissions)},
                timeout=CALL_TIMEOUT.total_seconds(),
            )
            if not response.ok:
                raise from_http_response(response)
            return list(response.json().get("permissions", ()))


@contextmanager
def _typed_errors(endpoint: str) -> Iterator[None]:
    host = urlsplit(endpoint).hostname or endpoint
    try:
        yield
    except GoogleAPICallError as error:
        raise _refusal_in(error.response) from None
    except (ParseError, UnicodeDecodeError):
        raise Unsure(f"The answer from {host} is not GCP's.") from None
    except requests.Timeout as error:
        raise _broken(error, f"{host} did not answer within {CALL_TIMEOUT.seconds} s.") from None
    except requests.RequestException as error:
        raise _broken(error, f"The connection to {host} failed ({type(error).__name__}).") from None


def _broken(error: requests.RequestException, message: str) -> BackendError:
    # To urllib3, a refused connection and an unknown host are kinds of `ConnectTimeoutError`.
    reason = getattr(error.args[0], "reason", None) if error.args else None
    if isinstance(reason, ConnectTimeoutError | ProxyError) or "CERTIFICATE_VERIFY_FAILED" in str(reason):
        return Fatal(f"{message} GCP cannot be reached: check the server's network.")
    return Unsure(message)


def _refusal_in(response: requests.Response) -> BackendError:
    try:
        error = response.json()["error"]
        parts = [*error.get("errors", ()), *error.get("details", ())]
        causes, words = [part.get("reason", "") for part in parts], error["message"]
    except (ValueError, LookupError, TypeError, AttributeError):  # A proxy's page.
        causes, words = [], f"{response.status_code} {response.reason}"
    return refusal(response.status_code, causes, words)
