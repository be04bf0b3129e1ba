"""Constrained numbers and text that several specs share."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

# The largest value of the database's integer columns.
MAX_COUNT = 2**31 - 1

Count = Annotated[int, Field(ge=0, le=MAX_COUNT)]
PositiveCount = Annotated[int, Field(ge=1, le=MAX_COUNT)]
Port = Annotated[int, Field(ge=1, le=65535)]
NonEmptyText = Annotated[str, Field(min_length=1)]


def matching(pattern: str, advice: str) -> AfterValidator:
    """Annotate text that must match a pattern in full. Users read the advice, not the pattern."""
    compiled = re.compile(pattern)

    def check(text: str) -> str:
        if not compiled.fullmatch(text):
            raise ValueError(advice)
        return text

    return AfterValidator(check)
