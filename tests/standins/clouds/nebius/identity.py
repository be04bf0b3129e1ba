"""A service account, and the exchange of its signed JWT for a token."""

import secrets
from functools import cache

import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.standins.clouds.nebius.wire import Refusal, invalid, not_found

ACCOUNT_ID, KEY_ID = "serviceaccount-e00robot", "publickey-e00first"
_EXCHANGE = {
    "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
    "requested_token_type": "urn:ietf:params:oauth:token-type:access_token",
    "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
}


@cache
def _key(_owner):
    return rsa.generate_private_key(65537, 2048)


def creds_of(owner):
    """Only those of "robot" are registered."""
    pem = _key(owner).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    ids = {"service_account_id": ACCOUNT_ID, "public_key_id": KEY_ID}
    return {"type": "service_account", **ids, "private_key_content": pem.decode()}


class Identity:
    def __init__(self):
        self.tokens = []
        self.lifetime = 12 * 3600

    def exchange(self, body):
        for field, value in _EXCHANGE.items():
            if body.get(field) != value:
                raise invalid(field, "is not supported")
        if (key_id := jwt.get_unverified_header(body["subject_token"]).get("kid")) != KEY_ID:
            raise not_found(key_id)
        try:
            jwt.decode(
                body["subject_token"],
                _key("robot").public_key(),
                ["RS256"],
                issuer=ACCOUNT_ID,
                subject=ACCOUNT_ID,
                options={"require": ["exp", "sub"], "verify_aud": False},
            )
        except jwt.InvalidTokenError as error:
            raise Refusal("UNAUTHENTICATED", f"Invalid JWT: {error}") from None
        self.tokens.append(f"ne1{secrets.token_hex(16)}")
        return {"access_token": self.tokens[-1], "token_type": "Bearer", "expires_in": self.lifetime}

    def authenticate(self, headers):
        if headers.get("authorization") not in (f"Bearer {token}" for token in self.tokens):
            raise Refusal("UNAUTHENTICATED", "The token is not valid")
