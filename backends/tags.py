"""The two tags by which the server knows what it owns."""

from collections.abc import Mapping
from uuid import UUID

from backends.errors import Fatal
from backends.protocol import SERVER_TAG, TOKEN_TAG


def refuse_own_tags(tags: Mapping[str, str]) -> None:
    """For those that a user gives."""
    for key in (SERVER_TAG, TOKEN_TAG):
        if key in tags:
            raise Fatal(f"The tag '{key}' is the server's own. Use another key.")


def token_among(tags: Mapping[str, str]) -> UUID | None:
    """None if somebody has removed or edited it."""
    try:
        return UUID(tags.get(TOKEN_TAG, ""))
    except ValueError:
        return None
