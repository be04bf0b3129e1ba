"""One single sign-on, from the way to the provider to the way back.

Nothing is stored meanwhile. Whoever began it, a browser or `dstack login`, holds a signed cookie with a seed,
from which the state, the nonce and the PKCE verifier are derived. A code is of no use without that cookie.
"""

import logging
import re
import secrets
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING
from urllib.parse import urlencode, urlsplit

from django.conf import settings
from django.core import signing
from django.http import HttpRequest, HttpResponse
from django.urls import reverse
from django.utils.crypto import constant_time_compare, salted_hmac

from dstackd.core.actions.identities import sign_in_as
from dstackd.core.client_addresses import client_address
from dstackd.core.errors import Refused
from dstackd.core.models import User

if TYPE_CHECKING:
    from dstackd.core.sso.provider import Provider

COOKIE_NAME = "dstackd_sso"
TIME_LIMIT = timedelta(minutes=15)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Flow:
    redirect_uri: str
    local_port: int | None = None  # Where `dstack login` waits.
    next_url: str = ""
    seed: str = field(default_factory=secrets.token_hex, repr=False)

    @classmethod
    def resume(cls, request: HttpRequest, state: str) -> "Flow":
        try:
            flow = cls(
                **signing.loads(request.COOKIES.get(COOKIE_NAME, ""), salt=COOKIE_NAME, max_age=TIME_LIMIT)
            )
        except signing.BadSignature:
            flow = None
        if flow is None or not constant_time_compare(state, flow.state):
            raise Refused("This sign-in was begun elsewhere, or too long ago. Start again.")
        return flow

    @property
    def state(self) -> str:
        return self._derive("state") + (f"-{self.local_port}" if self.local_port else "")

    def authorization_url(self) -> str:
        return _provider().authorization_url(state=self.state, **self._proofs())

    def hand_over(self, request: HttpRequest, response: HttpResponse, *, path: str) -> None:
        cookie = signing.dumps(asdict(self), salt=COOKIE_NAME)
        # Lax, because the way back is a link from the provider's site.
        response.set_cookie(
            COOKIE_NAME,
            cookie,
            TIME_LIMIT,
            path=path,
            secure=request.is_secure(),
            httponly=True,
            samesite="Lax",
        )

    def finish(self, request: HttpRequest, code: str, *, to: str) -> User:
        address = client_address(request)
        try:
            return sign_in_as(_provider().identify(code, **self._proofs()), address=address, to=to)
        except Refused as refusal:
            # The client shows no reason.
            logger.warning("A single sign-on from %s failed: %s", address, refusal)
            raise

    def _proofs(self) -> dict[str, str]:
        derived = {purpose: self._derive(purpose) for purpose in ("nonce", "verifier")}
        return derived | {"redirect_uri": self.redirect_uri}

    def _derive(self, purpose: str) -> str:
        return salted_hmac(f"{COOKIE_NAME}.{purpose}", self.seed, algorithm="sha256").hexdigest()


def provider_host() -> str | None:
    """None: single sign-on is off."""
    return urlsplit(settings.OIDC_ISSUER).hostname if settings.OIDC_ISSUER else None


def redirect_uri(request: HttpRequest, base_url: str | None = None) -> str:
    """At the public address by which the request came, or else at the first one."""
    host = request.get_host()
    origins = list(settings.CSRF_TRUSTED_ORIGINS) or [f"{request.scheme}://{host}"]
    origin = next((each for each in origins if urlsplit(each).netloc == host), origins[0])
    if base_url is not None and (origin := base_url.rstrip("/")) not in origins:
        raise Refused(
            "`base_url` is no address of this server. Leave it out, or add it to DSTACKD_PUBLIC_URL."
        )
    return origin + reverse("admin:sso_callback")


def waiting_client_url(state: str, code: str) -> str | None:
    """Where to send the browser on to, if `dstack login` began this. Without a code, the client gives up."""
    match = re.fullmatch(r"[0-9a-f]{64}-([1-9][0-9]{0,4})", state)
    if match is None or int(match[1]) > 65535:
        return None
    return f"http://127.0.0.1:{match[1]}/auth/callback?{urlencode({'code': code, 'state': state})}"


def _provider() -> "Provider":
    if not settings.OIDC_ISSUER:
        raise Refused("Single sign-on is off. It takes DSTACKD_OIDC_ISSUER and DSTACKD_OIDC_CLIENT_ID.")
    from dstackd.core.sso.provider import find_provider  # A server without it never loads joserfc.

    return find_provider()
