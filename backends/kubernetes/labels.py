"""Tags as labels."""

import re
from collections.abc import Mapping
from uuid import UUID

from backends.errors import Fatal
from backends.protocol import Json
from backends.tags import refuse_own_tags, token_among

APPLICATION = "app.kubernetes.io/name"
NAME_ANNOTATION = "dstackd-name"  # What the server calls it, for people.

_WORD = "[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_RULE = "at most 63 letters, digits, '-', '_' and '.', with a letter or a digit at each end"


def check_labels(tags: Mapping[str, str]) -> None:
    refuse_own_tags(tags)
    for key, value in tags.items():
        if not re.fullmatch(_WORD, key):
            raise Fatal(f"The tag '{key}' cannot be a Kubernetes label, whose key has {_RULE}.")
        if value and not re.fullmatch(_WORD, value):
            raise Fatal(f"The tag '{key}' cannot be a Kubernetes label, whose value has {_RULE}.")


def token_of(item: Json) -> UUID | None:
    return token_among(item["metadata"].get("labels", {}))
