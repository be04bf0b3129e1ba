"""Validation errors, worded for users and free of the values that were sent."""

import re
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

# What pydantic adds to a path for a mapping's key, or for a member of a union that `one_of` does not guide.
_NOT_A_FIELD = re.compile(r"[a-z-]*\[.*\]|constrained-[a-z]+")

# In place of messages that show the input, or speak of Python's classes.
_MESSAGES = {
    "extra_forbidden": "Unknown field. Check its spelling, or remove it",
    "model_type": "Input should be a mapping",
    "model_attributes_type": "Input should be a mapping",
    "dict_type": "Input should be a mapping",
    "union_tag_invalid": "{discriminator} should be one of {expected_tags}",
    "uuid_parsing": "Input should be a UUID",
    "value_error": "{error}",
}


def describe_problems(error: ValidationError) -> list[dict[str, Any]]:
    """Return the entries of a 422 response: `loc`, `msg` and `type`, once for each place."""
    problems: dict[tuple[str | int, ...], dict[str, Any]] = {}
    for details in error.errors(include_url=False, include_input=False):
        path = [part for part in details["loc"] if not _NOT_A_FIELD.fullmatch(str(part))]
        problems.setdefault(tuple(path), {"loc": path, "msg": _word(details), "type": details["type"]})
    return list(problems.values())


def _word(details: ErrorDetails) -> str:
    template = _MESSAGES.get(details["type"])
    return template.format_map(details.get("ctx", {})) if template else details["msg"]


def describe_error(error: ValidationError) -> str:
    """All of its problems, in one line."""
    problems = ([".".join(map(str, problem["loc"])), problem["msg"]] for problem in describe_problems(error))
    return "; ".join(": ".join(filter(None, parts)).rstrip(".") for parts in problems)
