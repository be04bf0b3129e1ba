"""Holds requests and answers to Google's discovery documents, which google-api-python-client ships."""

import json
import re
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.standins.clouds.gcp.wire import Refusal, require

_DOCUMENTS = {"/compute/v1/": "compute.v1.json", "/v1/": "cloudresourcemanager.v1.json"}
_TYPES = {
    "string": str,
    "boolean": bool,
    "integer": int,
    "number": int | float,
    "array": list,
    "object": dict,
}


@dataclass(frozen=True)
class Call:
    document: dict
    method: dict
    place: dict  # The path's parameters.
    query: dict
    body: dict

    @property
    def name(self):
        """Such as "instances.insert"."""
        return self.method["id"].partition(".")[2]

    def check(self):
        declared = self.document["parameters"] | self.method["parameters"]
        for name in self.query:
            require(declared.get(name, {}).get("location") == "query", name, "no such parameter")
        given = self.query | self.place
        for name, rule in declared.items():
            require(name in given or not rule.get("required"), name, "it is required")
            if name in given and rule["type"] == "string":
                self._check(given[name], rule, name)
        require("request" in self.method or not self.body, "resource", "the method takes no body")
        if "request" in self.method:
            self._check(self.body, self.method["request"], "resource")

    def check_answer(self, answer):
        try:
            self._check(answer, self.method["response"], "answer")
        except Refusal as refusal:
            raise AssertionError(f"The stand-in's own answer is wrong. {refusal}") from None

    def _check(self, value, schema, field):
        if "$ref" in schema:
            schema = self.document["schemas"][schema["$ref"]]
        require(isinstance(value, _TYPES[schema["type"]]), field, f"it must be of type {schema['type']}")
        if isinstance(value, list):
            for index, item in enumerate(value):
                self._check(item, schema["items"], f"{field}[{index}]")
        elif isinstance(value, dict):
            self._check_object(value, schema, field)
        elif isinstance(value, str):
            require(value in schema.get("enum", [value]), field, f"'{value}' is not among its values")
            pattern = r"-?\d+" if schema.get("format") in ("int64", "uint64") else schema.get("pattern")
            require(not pattern or re.fullmatch(pattern, value), field, f"'{value}' must match {pattern}")

    def _check_object(self, value, schema, field):
        properties = schema.get("properties", {})
        for name, item in value.items():
            rule = properties.get(name) or schema.get("additionalProperties")
            require(rule, f"{field}.{name}", "no such field")
            self._check(item, rule, f"{field}.{name}")
        if field.startswith("resource"):
            for name, rule in properties.items():
                is_required = self.method["id"] in rule.get("annotations", {}).get("required", ())
                require(name in value or not is_required, f"{field}.{name}", "it is required")


def read_call(request):
    url = urlsplit(request.path)
    prefix = next((prefix for prefix in _DOCUMENTS if url.path.startswith(prefix)), None)
    document, routes = _load(_DOCUMENTS[prefix]) if prefix else (None, {})
    for method in routes.get((request.method, url.path.count("/")), ()):
        template = document["servicePath"] + method["path"]
        # Compiling all of a thousand patterns would take longer than most tests.
        is_near = all(f"/{word}" in url.path for word in template.split("/") if "{" not in word)
        if is_near and (found := _pattern(template).fullmatch(url.path)):
            place = {name: unquote(value) for name, value in found.groupdict().items()}
            query = dict(parse_qsl(url.query, keep_blank_values=True))
            return Call(document, method, place, query, json.loads(request.body or "{}"))
    raise Refusal(404, "invalid", f"There is no method {request.method} {url.path}.")


@cache
def _pattern(template):
    return re.compile("/" + re.sub(r"\{\+?(\w+)\}", r"(?P<\1>[^/]+)", template))


@cache
def _load(name):
    """The document, and its methods by verb and depth. Those with the fewest parameters match first."""
    document = json.loads((files("googleapiclient") / "discovery_cache/documents" / name).read_bytes())
    methods = [
        it for resource in document["resources"].values() for it in resource.get("methods", {}).values()
    ]
    routes = {}
    for method in sorted(methods, key=lambda it: it["path"].count("{")):
        depth = f"/{document['servicePath']}{method['path']}".count("/")
        routes.setdefault((method["httpMethod"], depth), []).append(method)
    return document, routes
