"""Tags, limited to the characters that every cloud accepts."""

from typing import Annotated

from dstackd.core.specs.scalars import matching
from dstackd.core.specs.schemas import NUMBER, Shorthand

_Key = Annotated[str, matching(r"[A-Za-z0-9_-]{1,60}", "A tag's key is 1 to 60 letters, digits, `_` and `-`")]
_Value = Annotated[
    str,
    matching(
        r"[A-Za-z0-9 _.:/=+@-]{0,256}",
        "A tag's value is at most 256 letters, digits, spaces and characters from `_.:/=+@-`",
    ),
    Shorthand(NUMBER),
]

Tags = dict[_Key, _Value]
