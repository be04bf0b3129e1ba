"""Signing in to Nebius."""

import time
from datetime import timedelta
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from backends.errors import Fatal, NotAllowed
from backends.memo import Memo
from backends.nebius.config import ServiceAccountCreds
from backends.nebius.failures import Unreachable

if TYPE_CHECKING:
    from backends.nebius.sdk import Sdk

LONGEST_USE = timedelta(hours=1)


class Bearer:
    """Threads share one token. One of them renews it, and those that wait share its error."""

    def __init__(self, creds: ServiceAccountCreds) -> None:
        self._creds = creds
        self._memo = Memo(LONGEST_USE)

    def token(self, sdk: "Sdk") -> str:
        token, renew_at = self._memo.get("token", lambda: self._sign_in(sdk))
        if time.monotonic() >= renew_at:
            self.forget()
            token, _ = self._memo.get("token", lambda: self._sign_in(sdk))
        return token

    def forget(self) -> None:
        self._memo.clear()

    def _sign_in(self, sdk: "Sdk") -> tuple[str, float]:
        identity = self._identity
        try:
            answer = sdk.sign_in(*identity)
        except Unreachable:
            raise
        except (Fatal, NotAllowed) as error:
            # A key that is not found must not read as a machine that is not.
            raise NotAllowed(
                f"{error} Check that the service account and its key exist, that the ids in `creds` are "
                "theirs, and that the server's clock is right."
            ) from None
        return answer.access_token, time.monotonic() + answer.expires_in / 2

    @cached_property
    def _identity(self) -> tuple[str, str, RSAPrivateKey]:
        creds = self._creds
        if not (creds.service_account_id and creds.public_key_id and creds.private_key_content):
            raise Fatal(
                "Only the server's configuration file can name a file in `creds`. "
                "Give `service_account_id`, `public_key_id` and `private_key_content`."
            )
        return creds.service_account_id, creds.public_key_id, _private_key(creds.private_key_content)


@lru_cache(maxsize=8)  # Checking a key is slow, and projects often share one.
def _private_key(text: str) -> RSAPrivateKey:
    try:
        key = load_pem_private_key(text.removeprefix("\ufeff").strip().encode(errors="replace"), None)
    except TypeError:
        flaw = "has a passphrase"
    except (ValueError, UnsupportedAlgorithm):
        flaw = "is a public key" if "PUBLIC KEY-----" in text else "is damaged, or not in PEM form"
        if "\\n" in text:
            flaw = "has `\\n` in place of its line breaks, as in a JSON file"
    else:
        if isinstance(key, RSAPrivateKey):
            return key
        flaw = "is not an RSA key"
    raise NotAllowed(f"The private key in `creds` {flaw}. Give the service account's unencrypted RSA key.")
