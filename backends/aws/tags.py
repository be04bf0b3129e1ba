import re
from collections.abc import Mapping
from uuid import UUID

from backends.errors import Fatal
from backends.protocol import SERVER_TAG, TOKEN_TAG, Json
from backends.tags import refuse_own_tags, token_among

MOST_TAGS = 50
_OWN_KEYS = {"Name", SERVER_TAG, TOKEN_TAG}
# EC2 alone would take more, but the services that read its tags, such as billing and IAM, do not.
_ALLOWED = re.compile(r"[\w .:/=+@-]*")


def check_tags(tags: Mapping[str, str]) -> None:
    refuse_own_tags(tags)
    for key, value in tags.items():
        if why := _why_forbidden(key, value):
            raise Fatal(f"The tag {key[:40]!r} cannot be used on AWS: {why}. Change or remove it.")
    if len(tags.keys() | _OWN_KEYS) > MOST_TAGS:
        raise Fatal(
            f"AWS allows {MOST_TAGS} tags, of which the server needs {len(_OWN_KEYS)}, and there are "
            f"{len(tags)}, counting the backend's. Remove some."
        )


def _why_forbidden(key: str, value: str) -> str | None:
    if key.lower().startswith("aws:"):
        return "keys that start with `aws:` are AWS's own"
    if not key.strip() or len(key) > 127:
        return "a key has 1 to 127 characters"
    if len(value) > 256:
        return "a value has at most 256 characters"
    if not _ALLOWED.fullmatch(key + value):
        return "only letters, digits, spaces and `_.:/=+-@` are allowed"
    return None


def tag_specifications(tags: Mapping[str, str], *resource_types: str) -> list[Json]:
    return [{"ResourceType": kind, "Tags": tag_list(tags)} for kind in resource_types]


def tag_list(tags: Mapping[str, str]) -> list[Json]:
    return [{"Key": key, "Value": value} for key, value in tags.items()]


def tags_of(described: Json) -> dict[str, str]:
    return {tag["Key"]: tag.get("Value", "") for tag in described.get("Tags", ())}


def token_of(described: Json) -> UUID | None:
    return token_among(tags_of(described))


def is_owned(described: Json, server_id: UUID) -> bool:
    return tags_of(described).get(SERVER_TAG) == server_id.hex


def owned_by(server_id: UUID, token: UUID | None = None) -> dict[str, str]:
    """Conditions for `where`."""
    return {f"tag:{SERVER_TAG}": server_id.hex} | ({f"tag:{TOKEN_TAG}": token.hex} if token else {})
