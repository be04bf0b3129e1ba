"""Unions that choose their member first.

pydantic reports a failure once for each member that it tried, under that member's name. Choosing first gives
one problem, at the path that the user wrote.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from pydantic import BeforeValidator, GetJsonSchemaHandler, TypeAdapter, ValidationError
from pydantic_core import CoreSchema, InitErrorDetails

from dstackd.core.specs.base import VALUE_RULES, Spec
from dstackd.core.specs.schemas import JsonSchema


def parse_as(annotation: Any, value: Any) -> Any:
    """Validate a value against any type, by the rules of specs."""
    return _adapter(annotation).validate_python(value)


def one_of(choose: Callable[[Any], Any]) -> BeforeValidator:
    """Annotate a union with a function that returns the member for a raw value, or raises `ValueError`."""

    def parse(value: Any) -> Any:
        return value if isinstance(value, Spec) else parse_as(choose(value), value)

    return BeforeValidator(parse)


@dataclass(frozen=True, kw_only=True)
class _Tagged(BeforeValidator):
    field: str

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> JsonSchema:
        """A member has a default for the field, which is of no use until the member is known."""
        return handler(schema) | {"type": "object", "required": [self.field]}


def tagged(field: str, members: Mapping[str, Any]) -> BeforeValidator:
    """Annotate a union whose member is named by one of its fields."""
    choices = ", ".join(f"`{tag}`" for tag in members)

    def choose(value: Any) -> Any:
        if not isinstance(value, dict):
            raise ValueError(f"Expected a mapping whose `{field}` is one of {choices}")
        tag = value.get(field)
        if isinstance(tag, str) and tag in members:
            return members[tag]
        raise problem_at(field, f"Set it to one of {choices}")

    return _Tagged(one_of(choose).func, field=field)


def problem_at(field: str, message: str) -> ValidationError:
    """Return an error for one field, to raise from a validator of the whole mapping."""
    problem = InitErrorDetails(
        type="value_error", loc=(field,), input=None, ctx={"error": ValueError(message)}
    )
    return ValidationError.from_exception_data("Spec", [problem], hide_input=True)


@cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    has_own_rules = isinstance(annotation, type) and issubclass(annotation, Spec)
    return TypeAdapter(annotation, config=None if has_own_rules else VALUE_RULES)
