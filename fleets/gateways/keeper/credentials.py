"""Finding dstackd's tokens in an `Authorization` header, however they are sent. The proxy does the same."""

import base64
import hashlib
from contextlib import suppress

HINT_LENGTH = 12  # Of a digest: enough to tell a token from a service's own key.


def words_of(authorization: str) -> list[str]:
    """All that might be a token, with the user and the password of Basic auth."""
    words = authorization.split()
    if len(words) == 2 and words[0].lower() == "basic":
        with suppress(ValueError):
            user, _, password = base64.b64decode(words[1] + "==").decode("latin-1").partition(":")
            words += [user.strip(), password.strip()]
    return words


def digest_of(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
