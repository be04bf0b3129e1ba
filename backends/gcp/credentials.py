"""Signing in to Google."""

import json
import threading
from collections.abc import MutableMapping
from functools import partial
from typing import Any

import google.auth
from google.auth import exceptions, jwt
from google.auth.transport.requests import Request

from backends.errors import Fatal, NotAllowed
from backends.gcp.config import DefaultCreds, ServiceAccountCreds
from backends.gcp.names import SCOPE
from backends.protocol import CALL_TIMEOUT

UNIVERSE = "googleapis.com"
_WAY_OUT = "Use the JSON file that `gcloud iam service-accounts keys create` writes."


class Bearer:
    """What the SDK's sessions take for credentials. All of them share one token, which one thread renews."""

    universe_domain = UNIVERSE

    def __init__(self, creds: DefaultCreds | ServiceAccountCreds) -> None:
        self._creds = creds
        self._lock = threading.Lock()
        self._source: Any = None

    def before_request(
        self, _request: Any, _method: str, _url: str, headers: MutableMapping[str, str]
    ) -> None:
        if not self._lock.acquire(timeout=CALL_TIMEOUT.total_seconds()):
            raise Fatal("Signing in to GCP takes too long. Check the server's network.")
        try:
            self._signed_in().apply(headers)
        except exceptions.DefaultCredentialsError:
            raise NotAllowed(
                "The server has no usable default credentials for GCP. Point GOOGLE_APPLICATION_CREDENTIALS "
                "at some, or use `creds` of type `service_account`."
            ) from None
        except exceptions.GoogleAuthError as error:
            is_refused = isinstance(error, exceptions.RefreshError) and not error.retryable
            kind = NotAllowed if is_refused else Fatal
            raise kind(f"The server cannot sign in to GCP: {str(error.args[0])[:300]}") from None
        finally:
            self._lock.release()

    def refresh(self, _request: Any) -> None:
        """A session calls this after a 401, and would then repeat its request."""
        self._source = None
        raise NotAllowed(
            "GCP does not accept the credentials. Check that the key and its service account exist and are "
            "enabled, and that the server's clock is right."
        )

    def _signed_in(self) -> Any:
        source = self._source
        if source is None:
            creds = self._creds
            source = google.auth.default([SCOPE])[0] if isinstance(creds, DefaultCreds) else _from_key(creds)
            self._source = source
        if not source.valid:
            source.refresh(partial(Request(), timeout=CALL_TIMEOUT.total_seconds()))
        return source


def _from_key(creds: ServiceAccountCreds) -> Any:
    """Tokens are signed here, so no address or command that the file names is ever used."""
    if not creds.data:
        raise Fatal("`creds.data` is missing. Only the server's configuration file can use `creds.filename`.")
    try:
        key = json.loads(creds.data.removeprefix("\ufeff"))
    except (ValueError, RecursionError):
        raise NotAllowed(f"The key in `creds` is not JSON. {_WAY_OUT}") from None
    if not isinstance(key, dict) or key.get("type") != "service_account":
        raise NotAllowed(f"The `type` of the key in `creds` is not `service_account`. {_WAY_OUT}")
    if key.get("universe_domain", UNIVERSE) != UNIVERSE:
        raise NotAllowed(f"The `universe_domain` of the key in `creds` is not {UNIVERSE}. {_WAY_OUT}")
    parts = {name: key.get(name) for name in ("client_email", "private_key_id", "private_key")}
    for name, value in parts.items():
        if not isinstance(value, str) or not value:
            raise NotAllowed(f"The key in `creds` has no `{name}`. {_WAY_OUT}")
    try:
        signer = jwt.Credentials.from_service_account_info(
            parts, audience=None, additional_claims={"scope": SCOPE}
        )
        signer.refresh(None)  # A key of another algorithm fails only when it signs.
    except (ValueError, TypeError):
        raise NotAllowed(f"The `private_key` of the key in `creds` is damaged. {_WAY_OUT}") from None
    return signer
