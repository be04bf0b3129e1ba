"""The API that programs may rely on. `python -m tests.api.record` adds to the record what is new."""

import json
import os
import sys
from pathlib import Path

import django
from django.test import Client

from tests.api.breaks import find_breaks

RECORD = Path(__file__).with_name("openapi.json")

_PROSE = {"title", "summary", "description", "example", "examples", "tags", "discriminator"}
_DATA = {"default", "const", "enum"}
_IMPLIED = [("default", None), ("parameters", [])]


def served_description():
    return Client().get("/openapi.json").json()


def contract(description):
    """Still OpenAPI, but without its prose, and without each route's list of the shared failures."""
    components = description["components"]
    return {
        "openapi": description["openapi"],
        "info": {"title": description["info"]["title"], "version": "recorded"},
        "security": description["security"],
        "paths": {
            path: {method: _operation(part) for method, part in item.items() if method not in _PROSE}
            for path, item in sorted(description["paths"].items())
        },
        "components": {
            "securitySchemes": _without_prose(components["securitySchemes"]),
            "responses": _responses(components["responses"]),
            "schemas": _each_without_prose(components["schemas"]),
        },
    }


def update_record(path, description):
    """Return the breaks. If there is one, the record stays as it is."""
    current = contract(description)
    breaks = find_breaks(json.loads(path.read_text()), current)
    if not breaks:
        path.write_text(_laid_out(current) + "\n")
    return breaks


def _operation(operation):
    return _without_prose(operation) | {"responses": _responses(operation["responses"])}


def _responses(responses):
    return {
        status: {"description": ""} | _without_prose(response)  # OpenAPI demands the key.
        for status, response in responses.items()
        if "$ref" not in response
    }


def _without_prose(part):
    if isinstance(part, list):
        return [_without_prose(item) for item in part]
    if not isinstance(part, dict):
        return part
    clean = {"properties": _each_without_prose} | dict.fromkeys(_DATA, lambda value: value)
    return {
        key: clean.get(key, _without_prose)(value)
        for key, value in part.items()
        if key not in _PROSE and (key, value) not in _IMPLIED
    }


def _each_without_prose(named):
    """The keys are names, and a field may well be called `description`."""
    return {name: _without_prose(schema) for name, schema in sorted(named.items())}


def _laid_out(part, keys=()):
    """JSON with a line for each part of a route and each field of a schema, for the sake of diffs."""
    is_spread = len(keys) < 4 or keys[3:] == ("properties",)
    if not (isinstance(part, dict) and part and is_spread):
        return json.dumps(part)
    lines = (f"{json.dumps(key)}: {_laid_out(value, (*keys, key))}" for key, value in part.items())
    indent = "\n" + " " * len(keys)
    return "{" + ",".join(f"{indent} {line}" for line in lines) + indent + "}"


if __name__ == "__main__":
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    django.setup()
    if refused := update_record(RECORD, served_description()):
        sys.exit("\n  ".join(["Nothing is recorded, since these changes would break programs:", *refused]))
