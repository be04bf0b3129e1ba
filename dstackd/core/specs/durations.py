"""Durations: whole seconds on the wire, and also `90s`, `5m`, `2h`, `3d` or `1w` in files."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from dstackd.core.specs.schemas import BOOLEAN, Shorthand, text_like

_SECONDS_IN = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_AMOUNT_AND_UNIT = re.compile(r"([+-]?\d{1,30}) *([smhdw]?)")

# Far beyond real use, yet safe to add to any date.
MAX_DURATION_YEARS = 100
MAX_DURATION = MAX_DURATION_YEARS * 365 * _SECONDS_IN["d"]
# How the wire spells `off` in an idle duration.
NEVER = -1


def _to_seconds(value: Any) -> int:
    if isinstance(value, str) and (match := _AMOUNT_AND_UNIT.fullmatch(value.strip())):
        value = int(match[1]) * _SECONDS_IN[match[2]]
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError("Write a duration as seconds, or as a whole number with a unit: s, m, h, d or w")
    if value < 0:
        raise ValueError("A duration cannot be negative")
    if not value <= MAX_DURATION:  # Also true of NaN.
        raise ValueError(f"A duration cannot be longer than {MAX_DURATION_YEARS} years")
    return int(value)


def _to_seconds_or(value: Any, *, off: int | str | None) -> int | str | None:
    # YAML reads a bare `off` as false, and `on` as true, which asks for the default.
    if value is False or value == "off":
        return off
    return None if value is None or value is True else _to_seconds(value)


def _to_idle_seconds(value: Any) -> int | str | None:
    return NEVER if value in (NEVER, str(NEVER)) else _to_seconds_or(value, off=NEVER)


_WITH_UNIT = text_like("90s", "5m", "2h", "3d", "1w")
_SWITCHABLE = Shorthand(_WITH_UNIT, BOOLEAN)

Duration = Annotated[int, BeforeValidator(_to_seconds), Shorthand(_WITH_UNIT)]

# These three take `off`, and differ in how the wire spells it. In all of them, None means the default.
DurationOrOff = Annotated[
    int | Literal["off"] | None, BeforeValidator(lambda value: _to_seconds_or(value, off="off")), _SWITCHABLE
]
IdleDuration = Annotated[int | None, BeforeValidator(_to_idle_seconds), _SWITCHABLE]
OffByDefaultDuration = Annotated[
    int | None, BeforeValidator(lambda value: _to_seconds_or(value, off=None)), _SWITCHABLE
]
