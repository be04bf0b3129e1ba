"""Environment variables. Any value may be a secret, so no message here shows one."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator

from dstackd.core.specs.base import Spec, require_distinct
from dstackd.core.specs.schemas import NUMBER, Shorthand, text_like
from dstackd.core.specs.unions import one_of

_LISTED_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class EnvSentinel(Spec):
    """Stands for the value of a variable in the environment of whoever applies the file."""

    key: str


def _choose_value_type(value: Any) -> type:
    if isinstance(value, dict):
        return EnvSentinel
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError("The value must be text or a number. Put it in quotes")
    return str


def _split_entry(position: int, entry: Any) -> tuple[str, str | EnvSentinel]:
    name, equals, value = entry.partition("=") if isinstance(entry, str) else ("", "", "")
    if not _LISTED_NAME.fullmatch(name):
        raise ValueError(
            f"Entry {position} must be `NAME=value` or `NAME`, with letters, digits and `_` in the name"
        )
    return name, value if equals else EnvSentinel(key=name)


def _to_mapping(env: Any) -> dict[Any, Any]:
    if isinstance(env, list):
        entries = [_split_entry(position, entry) for position, entry in enumerate(env, start=1)]
        require_distinct((name for name, _ in entries), field="name")
        return dict(entries)
    if not isinstance(env, dict):
        raise ValueError("Expected a mapping of names to values, or a list of `NAME=value`")
    # Checked here, not as the type of keys: the path of that error would show the `value` of `NAME=value`.
    for position, name in enumerate(env, start=1):
        if name == "" or (isinstance(name, str) and "=" in name):
            raise ValueError(f"The name of entry {position} is empty or has `=`. Write `NAME: value`")
    return env


Env = Annotated[
    dict[str, Annotated[str | EnvSentinel, one_of(_choose_value_type), Shorthand(NUMBER)]],
    BeforeValidator(_to_mapping),
    Shorthand({"type": "array", "items": text_like("NAME=value")}),
]
