"""JSON Schemas of many types at once, which share their named parts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ConfigDict, TypeAdapter, with_config
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode
from pydantic_core import CoreSchema, core_schema
from typing_extensions import TypedDict

from dstackd.core.specs.schemas import JsonSchema

_PLACE = "#/components/schemas/"
# pydantic leaves its own words on a number whose bounds come after a validator.
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


@dataclass(frozen=True)
class Components:
    requests: dict[str, JsonSchema]
    replies: dict[str, JsonSchema]
    named: dict[str, JsonSchema]

    def follow(self, reference: JsonSchema) -> JsonSchema:
        return self.named[reference["$ref"].removeprefix(_PLACE)]

    def used_by(self, document: object) -> dict[str, JsonSchema]:
        """The named schemas that it refers to, however indirectly."""
        used: dict[str, JsonSchema] = {}
        pending = [document]
        while pending:
            match part := pending.pop():
                case list():
                    pending += part
                case dict():
                    pending += part.values()
                case str() if part.startswith(_PLACE) and (name := part.removeprefix(_PLACE)) not in used:
                    used[name] = self.named[name]
                    pending.append(used[name])
        return dict(sorted(used.items()))


def describe_types(*, requests: Mapping[str, Any], replies: Mapping[str, Any]) -> Components:
    """A type that differs between requests and replies gets two names, in `-Input` and `-Output`."""
    modes: dict[JsonSchemaMode, Mapping[str, Any]] = {"validation": requests, "serialization": replies}
    inputs = [(mode, mode, _gathered(mode, types)) for mode, types in modes.items()]
    _, named = _Generator(ref_template=_PLACE + "{model}").generate_definitions(inputs)
    schemas = {str(name): schema for name, schema in named.items()}
    return Components(
        schemas.pop("Validation")["properties"], schemas.pop("Serialization")["properties"], schemas
    )


def _gathered(name: str, types: Mapping[str, Any]) -> CoreSchema:
    """As the fields of one type, so that what they share is built once."""
    whole = TypedDict(name, {**types})  # type: ignore[misc]
    return TypeAdapter(with_config(ConfigDict(use_attribute_docstrings=True))(whole)).core_schema


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def normalize_name(self, name: str) -> str:
        """`Range[int]` becomes `RangeInt`, and a name that needs its module `BackendsAwsConfigOsImage`."""
        return "".join(word[0].upper() + word[1:] for word in re.findall(r"[A-Za-z0-9]+", name))

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchema:
        described = super().model_schema(schema)
        if self.mode == "serialization" and described.get("additionalProperties") is False:
            del described["additionalProperties"]  # A later release may add a field.
        return described

    def sort(self, value: JsonSchema, parent_key: str | None = None) -> JsonSchema:
        return dict(_with_standard_bounds(super().sort(value, parent_key)))


def _with_standard_bounds(part: Any) -> Any:
    if isinstance(part, list):
        return [_with_standard_bounds(item) for item in part]
    if not isinstance(part, dict):
        return part
    names = _BOUNDS if part.get("type") in ("integer", "number") else {}
    return {names.get(key, key): _with_standard_bounds(value) for key, value in part.items()}
