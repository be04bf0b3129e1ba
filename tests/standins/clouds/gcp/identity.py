"""A service account's key, and the check of what was signed with it."""

import json
import time
from base64 import urlsafe_b64decode
from functools import cache

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

KEY_ID = "0123456789abcdef0123456789abcdef01234567"
SCOPE = "https://www.googleapis.com/auth/cloud-platform"


@cache
def _private_key():
    return rsa.generate_private_key(65537, 1024)  # Google's are longer, and far slower to load.


def key_file(email, token_uri, key_id=KEY_ID):
    pem = _private_key().private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    fields = {"private_key_id": key_id, "private_key": pem.decode(), "client_email": email}
    return json.dumps({"type": "service_account", **fields, "token_uri": token_uri}, indent=2)


def is_signed_by(email, token):
    try:
        header, claims, signature = (urlsafe_b64decode(f"{part}==") for part in token.split("."))
        signed = token.rpartition(".")[0].encode()
        _private_key().public_key().verify(signature, signed, padding.PKCS1v15(), hashes.SHA256())
    except (ValueError, InvalidSignature):
        return False
    claims = json.loads(claims)
    return (
        json.loads(header).get("kid") == KEY_ID
        and (claims["iss"], claims.get("scope")) == (email, SCOPE)
        and time.time() < claims["exp"] <= claims["iat"] + 3600
    )
