"""The base of every spec: what users write in YAML, and what the client sends and reads back."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, GetJsonSchemaHandler, model_validator
from pydantic_core import CoreSchema

from dstackd.core.specs.schemas import JsonSchema, or_else

# Also holds for values that are parsed outside a model.
VALUE_RULES = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False, hide_input_in_errors=True)


class Spec(BaseModel):
    model_config = VALUE_RULES | ConfigDict(extra="forbid", frozen=True, defer_build=True)


class ShorthandSpec(Spec):
    """A spec that can be written in other forms than the mapping that it dumps."""

    SHORTHAND: ClassVar[tuple[JsonSchema, ...]] = ()  # Those forms, for the API's description.

    @classmethod
    def expand(cls, value: Any) -> Any:
        """Return the mapping that `value` stands for. Leave other values alone, for pydantic to judge."""
        return value

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        return cls.expand(value)

    @classmethod
    def loosen(cls, mapping: JsonSchema) -> None:
        """Change the schema of the mapping, if `expand` takes fields that it lacks or fills some in."""

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: CoreSchema, handler: GetJsonSchemaHandler) -> JsonSchema:
        described = handler(schema)
        mapping = handler.resolve_ref_schema(described)
        if handler.mode == "validation" and "properties" in mapping:
            cls.loosen(mapping)
            widened = or_else(dict(mapping), *cls.SHORTHAND)
            mapping.clear()  # In place, since references lead to it.
            mapping.update(widened)
        return described


class ExclusiveSpec(Spec):
    """A spec with fields that rule each other out."""

    # A field, and the fields that cannot be used with it.
    EXCLUSIVE: ClassVar[dict[str, tuple[str, ...]]] = {}

    def uses(self, field: str) -> bool:
        """Tell whether a field asks for something. The client sends null, false or [] if it does not."""
        value = getattr(self, field)
        return value is not None and value is not False and value != []

    @model_validator(mode="after")
    def _check_exclusive_fields(self) -> Self:
        for field in filter(self.uses, self.EXCLUSIVE):
            for rival in filter(self.uses, self.EXCLUSIVE[field]):
                raise ValueError(f"`{field}` cannot be used with `{rival}`. Remove one of them")
        return self


def require_distinct(values: Iterable[Hashable], *, field: str) -> None:
    """Refuse a list whose entries share a value of `field`. The message shows it, so pass no secrets."""
    for value, count in Counter(values).items():
        if count > 1:
            raise ValueError(f"{count} entries have the `{field}` '{value}'. Give each its own")
