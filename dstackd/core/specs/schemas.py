"""What JSON Schema should say of a type, where pydantic cannot tell. None of it changes validation."""

from typing import Any

from pydantic import GetJsonSchemaHandler, GetPydanticSchema
from pydantic_core import CoreSchema

JsonSchema = dict[str, Any]

TEXT: JsonSchema = {"type": "string"}
NUMBER: JsonSchema = {"type": "number"}
BOOLEAN: JsonSchema = {"type": "boolean"}
NULL: JsonSchema = {"type": "null"}


def text_like(*examples: str) -> JsonSchema:
    return TEXT | {"examples": list(examples)}


def or_else(schema: JsonSchema, *forms: JsonSchema) -> JsonSchema:
    """A schema that takes those forms too."""
    if not forms:
        return schema
    about = {key: schema[key] for key in ("title", "description", "default") if key in schema}
    own = {key: value for key, value in schema.items() if key not in about}
    return about | {"anyOf": [*(own["anyOf"] if own.keys() == {"anyOf"} else [own]), *forms]}


class Shorthand:
    """Annotates a type with the other forms that its validator reads."""

    def __init__(self, *forms: JsonSchema) -> None:
        self._forms = forms

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> JsonSchema:
        return or_else(handler(schema), *(self._forms if handler.mode == "validation" else ()))


def holding(annotation: Any) -> GetPydanticSchema:
    """Annotate plain data in a reply, such as a stored spec, with the type whose wire form it has."""
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(annotation))
