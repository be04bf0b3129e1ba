"""A route, as an operation of OpenAPI."""

import inspect
from functools import reduce
from operator import or_
from types import NoneType, UnionType
from typing import Any, NoReturn, Union, get_args, get_origin

from django.http import HttpResponseBase

from dstackd.core.api.openapi.components import Components
from dstackd.core.api.openapi.texts import EXAMPLES, FAILURES
from dstackd.core.api.routes import Callers, RoleGuard, Route
from dstackd.core.api.wire import Json
from dstackd.core.specs.schemas import NULL, TEXT, JsonSchema

PROJECT_PARAMETER = {
    "name": "project_name",
    "in": "path",
    "required": True,
    "schema": TEXT | {"pattern": "^[-a-zA-Z0-9_]+$"},
    "example": "main",
}

_CALLERS = {
    Callers.ANYONE: "Anyone, without a token.",
    Callers.USERS: "Any user.",
    Callers.GLOBAL_ADMINS: "Global admins.",
}
_FILE = {
    "type": "object",
    "required": ["file"],
    "properties": {
        "file": TEXT | {"format": "binary", "description": "Its file name is its SHA-256, in hex."}
    },
}


def as_json(schema: JsonSchema, **more: object) -> Json:
    return {"content": {"application/json": {"schema": schema, **more}}}


def failures(*statuses: int) -> Json:
    return {str(status): {"$ref": f"#/components/responses/{FAILURES[status][0]}"} for status in statuses}


def json_reply(route: Route) -> Any:
    """The type of its reply, without the responses that its handler makes itself. None: it has none."""
    kinds = [kind for kind in _kinds_of_reply(route) if not _is_response(kind) and kind is not NoReturn]
    return reduce(or_, [Json if kind in (None, NoneType) else kind for kind in kinds]) if kinds else None


def describe_route(route: Route, components: Components) -> Json:
    words = [word for word in route.path.split("/")[2:] if not word.startswith("{")]
    summary, _, details = route.description.partition("\n\n")
    operation = {
        "operationId": "_".join(words),
        "tags": [words[1] if words[0] == "project" else words[0]],
        "summary": summary.partition(". ")[0].rstrip("."),
        "description": "\n\n".join(filter(None, [summary, details, f"**For:** {_who_may_call(route)}"])),
        "parameters": _parameters(route, components),
        "responses": _successes(route, components) | _failures(route),
    }
    if route.callers is Callers.ANYONE:
        operation["security"] = []
    if route.upload_query:
        operation["requestBody"] = {"required": True, "content": {"multipart/form-data": {"schema": _FILE}}}
    elif route.body and route.method == "post":
        operation["requestBody"] = _body(route, components)
    return operation


def _who_may_call(route: Route) -> str:
    if isinstance(route.guard, RoleGuard):
        return f"Members of the project with at least the role `{route.guard.role}`."
    return inspect.getdoc(route.guard) or "" if route.guard else _CALLERS[route.callers]


def _body(route: Route, components: Components) -> Json:
    schema = components.requests[route.path]
    examples = {name: {"value": value} for name, value in EXAMPLES.get(route.path, {}).items()}
    content = as_json(schema, examples=examples) if examples else as_json(schema)
    return {"required": "required" in components.follow(schema), **content}


def _parameters(route: Route, components: Components) -> list[Json]:
    in_path = [
        PROJECT_PARAMETER
        if name == PROJECT_PARAMETER["name"]
        else {"name": name, "in": "path", "required": True, "schema": TEXT | {"minLength": 1}}
        for name in route.path_parts
    ]
    has_query = route.upload_query or (route.body and route.method == "get")
    query = components.follow(components.requests[route.path]) if has_query else {}
    return in_path + [
        {
            "name": name,
            "in": "query",
            "required": name in query.get("required", ()),
            "schema": _not_null(field),
        }
        for name, field in query.get("properties", {}).items()
        if name not in route.path_parts
    ]


def _not_null(field: JsonSchema) -> JsonSchema:
    """A URL has no null: the parameter is left out."""
    if NULL not in field.get("anyOf", ()):
        return field
    forms = [form for form in field["anyOf"] if form != NULL]
    about = {key: value for key, value in field.items() if key != "anyOf" and value is not None}
    return about | (forms[0] if len(forms) == 1 else {"anyOf": forms})


def _successes(route: Route, components: Components) -> Json:
    responses: Json = {
        str(kind.status_code): {"description": "See `Location`." if kind.status_code == 302 else "Not JSON."}
        for kind in filter(_is_response, _kinds_of_reply(route))
    }
    if route.path in components.replies:
        meaning = "Done. The body is `{}`." if route.reply is None else "Done."
        responses["200"] = {"description": meaning, **as_json(components.replies[route.path])}
    return responses


def _failures(route: Route) -> Json:
    statuses = [400, 422, 503]
    statuses += [] if route.callers is Callers.ANYONE else [401]
    statuses += [403, 404] if route.path_parts else [403]
    statuses += [415] if route.upload_query else [413] if route.method == "post" else []
    return failures(*sorted(statuses))


def _kinds_of_reply(route: Route) -> tuple[Any, ...]:
    return get_args(route.reply) if get_origin(route.reply) in (Union, UnionType) else (route.reply,)


def _is_response(kind: Any) -> bool:
    return get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, HttpResponseBase)
