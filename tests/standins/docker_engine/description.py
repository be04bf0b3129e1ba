"""Checks requests against the API description that Docker publishes."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

TYPES = {"object": dict, "array": list, "string": str, "integer": int, "boolean": bool}
QUERY_VALUES = {"boolean": "true|false|0|1", "integer": r"-?\d+", "string": "(?s).*"}


class Violation(Exception):
    pass


class Description:
    def __init__(self, path: Path) -> None:
        swagger = json.loads(path.read_bytes())
        self._paths, self._definitions = swagger["paths"], swagger["definitions"]

    def check(self, method: str, path: str, query: dict[str, str], body: Any) -> tuple[str, list[str]]:
        """Return the operation's id and the values in its path."""
        for template, operations in self._paths.items():
            pattern = template.replace("{id}", "([^/]+)").replace("{name}", "(.+)")
            if (match := re.fullmatch(pattern, path)) and (operation := operations.get(method.lower())):
                if faults := list(self._request_faults(operation.get("parameters", []), query, body)):
                    raise Violation("; ".join(faults))
                return operation["operationId"], list(match.groups())
        raise Violation("no such operation")

    def _request_faults(self, parameters: list[Any], query: dict[str, str], body: Any) -> Iterator[str]:
        known = {each["name"]: each for each in parameters if each["in"] == "query"}
        for name, value in query.items():
            if name not in known or not re.fullmatch(QUERY_VALUES[known[name]["type"]], value):
                yield f"the query cannot have {name}={value}"
        yield from (f"{name} is missing" for name in known.keys() - query if known[name].get("required"))
        expected = next((each for each in parameters if each["in"] == "body"), {})
        if body is None and expected.get("required"):
            yield "the body is missing"
        elif body is not None and expected.get("schema", {}).get("format") != "binary":
            yield from self._faults(body, expected["schema"], "body") if expected else ["it takes no body"]

    def _faults(self, value: Any, schema: Any, where: str) -> Iterator[str]:
        schema = self._flatten(schema)
        if value is None and schema["type"] in ("array", "object"):  # Go's nil, as Docker's own client sends.
            return
        if type(value) is not TYPES[schema["type"]]:
            yield f"{where} is no {schema['type']}"
        elif value not in schema.get("enum", [value]):
            yield f"{where} is none of {schema['enum']}"
        elif isinstance(value, list):
            if not schema.get("minItems", 0) <= len(value) <= schema.get("maxItems", len(value)):
                yield f"{where} has the wrong length"
            for item in value:
                yield from self._faults(item, schema["items"], f"{where}[]")
        elif isinstance(value, dict):
            for name, item in value.items():
                inner = schema.get("properties", {}).get(name, schema.get("additionalProperties"))
                yield from self._faults(item, inner, f"{where}.{name}") if inner else [f"no {where}.{name}"]
        elif type(value) is int and value < schema.get("minimum", value):
            yield f"{where} is too small"

    def _flatten(self, schema: Any) -> Any:
        if "$ref" in schema:
            return self._flatten(self._definitions[schema["$ref"].rpartition("/")[2]])
        if "allOf" in schema:
            parts = [self._flatten(part)["properties"] for part in schema["allOf"]]
            return {"type": "object", "properties": {name: part[name] for part in parts for name in part}}
        return schema
