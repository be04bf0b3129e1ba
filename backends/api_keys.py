"""Keys as people paste them."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from dstackd.core.specs.base import Spec


def _to_key(text: str) -> str:
    if not re.fullmatch(r"[!-~]{1,256}", key := text.strip()):
        raise ValueError("The key is empty, or has characters that no key has. Copy it again")
    return key


Key = Annotated[str, AfterValidator(_to_key)]


class ApiKeyCreds(Spec):
    """For a provider that takes one key, as a bearer token."""

    type: Literal["api_key"] = "api_key"
    api_key: Key = Field(repr=False)
