"""The OpenID provider: where its endpoints are, and whom it says a code stands for."""

import base64
import hashlib
import re
import time
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, cast
from urllib.parse import quote, urlencode

from django.conf import settings
from joserfc import jwt
from joserfc.errors import InvalidClaimError, JoseError
from joserfc.jwk import KeySet
from joserfc.jws import JWSRegistry

from dstackd.core.actions.identities import Person
from dstackd.core.models.sign_ins import MAX_SUBJECT_LENGTH
from dstackd.core.sso.calls import ProviderError, fetch

_DISCOVERY_SECONDS = 300
_CLOCK_SKEW_SECONDS = 120
# Only those with a public key: `none` proves nothing, and a published key is no HMAC secret.
_ALGORITHMS = [f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)]
_PLAIN_EMAIL = re.compile(r"[!-~]{1,64}@[!-~]{1,189}")  # 254 characters in all.
_ENDPOINTS = ("authorization_endpoint", "token_endpoint", "jwks_uri")


@dataclass(frozen=True)
class Provider:
    issuer: str
    authorization_endpoint: str
    token_endpoint: str
    jwks_uri: str
    userinfo_endpoint: str | None
    takes_basic_auth: bool

    def authorization_url(self, *, redirect_uri: str, state: str, nonce: str, verifier: str) -> str:
        challenge = base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest()).rstrip(b"=")
        query = {
            "response_type": "code",
            "client_id": settings.OIDC_CLIENT_ID,
            "redirect_uri": redirect_uri,
            "scope": "openid email",
            "state": state,
            "nonce": nonce,
            "code_challenge": challenge.decode(),
            "code_challenge_method": "S256",
        }
        separator = "&" if "?" in self.authorization_endpoint else "?"
        return self.authorization_endpoint + separator + urlencode(query)

    def identify(self, code: str, *, redirect_uri: str, nonce: str, verifier: str) -> Person:
        form = {"code": code, "redirect_uri": redirect_uri, "code_verifier": verifier}
        tokens = self._redeem(form | {"grant_type": "authorization_code"})
        # The keys are read afresh each time, so a new one counts at once and a withdrawn one no longer.
        claims = check_id_token(tokens.get("id_token"), fetch(self.jwks_uri), issuer=self.issuer, nonce=nonce)
        subject = claims["sub"]
        if not {"email", "email_verified"} <= claims.keys() and self.userinfo_endpoint:
            claims = fetch(self.userinfo_endpoint, authorization=f"Bearer {tokens.get('access_token')}")
            if claims.get("sub") != subject:
                raise ProviderError("described another person than its ID token did")
        return Person(self.issuer, subject, _verified_email(claims))

    def _redeem(self, form: dict[str, str]) -> dict[str, Any]:
        client_id, secret = str(settings.OIDC_CLIENT_ID), settings.OIDC_CLIENT_SECRET
        if secret and self.takes_basic_auth:
            pair = f"{quote(client_id, safe='')}:{quote(secret, safe='')}".encode()  # RFC 6749, 2.3.1.
            return fetch(
                self.token_endpoint, form=form, authorization=f"Basic {base64.b64encode(pair).decode()}"
            )
        client = {"client_id": client_id} | ({"client_secret": secret} if secret else {})
        return fetch(self.token_endpoint, form=form | client)


def find_provider() -> Provider:
    return _discover(settings.OIDC_ISSUER, time.monotonic() // _DISCOVERY_SECONDS)


def check_id_token(id_token: object, keys: dict[str, Any], *, issuer: str, nonce: str) -> dict[str, Any]:
    """Return its claims, if it passes the checks of OpenID Connect Core, 3.1.3.7."""
    if not isinstance(id_token, str):
        raise ProviderError("sent no ID token")
    expected = jwt.JWTClaimsRegistry(
        leeway=_CLOCK_SKEW_SECONDS,
        iss={"essential": True, "value": issuer},
        aud={"essential": True, "value": str(settings.OIDC_CLIENT_ID)},
        azp={"value": str(settings.OIDC_CLIENT_ID)},
        nonce={"essential": True, "value": nonce},
        sub={"essential": True},
        exp={"essential": True},
        iat={"essential": True},
    )
    # Providers add their own fields to the header.
    registry = JWSRegistry(algorithms=_ALGORITHMS, strict_check_header=False)
    try:
        claims = jwt.decode(id_token, KeySet.import_key_set(cast(Any, keys)), registry=registry).claims
        expected.validate(claims)
        if len(claims["sub"]) > MAX_SUBJECT_LENGTH or not claims["sub"].isprintable():
            raise InvalidClaimError("sub")
        if isinstance(claims["aud"], list) and len(claims["aud"]) > 1 and "azp" not in claims:
            raise InvalidClaimError("aud")
    except JoseError as error:
        raise ProviderError(f"sent an ID token that is not valid ({str(error).strip(': ')[:200]})") from None
    except (KeyError, TypeError, ValueError):
        raise ProviderError("sent an ID token or keys that cannot be read") from None
    return claims


@lru_cache(maxsize=1)
def _discover(issuer: str, _period: float) -> Provider:
    document = fetch(f"{issuer.rstrip('/')}/.well-known/openid-configuration")
    # Some end their name in a slash, which is easily left out of the setting.
    if str(named := document.get("issuer")).rstrip("/") != issuer.rstrip("/"):
        raise ProviderError(f"calls itself {named!r:.200}. Set DSTACKD_OIDC_ISSUER to that, if it is right")
    scheme = "https" if issuer.startswith("https:") else "https?"
    for name in (*_ENDPOINTS, *(["userinfo_endpoint"] if document.get("userinfo_endpoint") else [])):
        if not re.fullmatch(rf"{scheme}://[!-~]+", str(document.get(name))):
            raise ProviderError(f"names no {name} that is as safe as its own address")
    methods = document.get("token_endpoint_auth_methods_supported")
    return Provider(
        issuer=document["issuer"],
        **{name: document[name] for name in _ENDPOINTS},
        userinfo_endpoint=document.get("userinfo_endpoint"),
        takes_basic_auth=not isinstance(methods, list) or "client_secret_basic" in methods,
    )


def _verified_email(claims: dict[str, Any]) -> str | None:
    """ASCII only, since a database may fold other letters into those of someone else's address."""
    email = claims.get("email")
    is_plain = isinstance(email, str) and _PLAIN_EMAIL.fullmatch(email)
    return email if is_plain and claims.get("email_verified") in (True, "true") else None
