"""A route, as an operation of OpenAPI."""

import inspect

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


def describe_route(route: Route, components: Components) -> Json:
    words = [word for word in route.path.split("/")[2:] if not word.startswith("{")]
    operation = {
        "operationId": "_".join(words),
        "tags": [words[1] if words[0] == "project" else words[0]],
        "summary": route.description.partition(". ")[0].rstrip("."),
        "description": f"{route.description}\n\n**For:** {_who_may_call(route)}",
        "parameters": _parameters(route, components),
        "responses": _success(route, components) | _failures(route),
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
    return _CALLERS[route.callers] if route.guard is None else inspect.getdoc(route.guard) or ""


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


def _success(route: Route, components: Components) -> Json:
    if route.path not in components.replies:
        return {}
    meaning = "Done. The body is `{}`." if route.reply is None else "Done."
    return {"200": {"description": meaning, **as_json(components.replies[route.path])}}


def _failures(route: Route) -> Json:
    statuses = [400, 422, 503]
    statuses += [] if route.callers is Callers.ANYONE else [401]
    statuses += [403, 404] if route.path_parts else [403]
    statuses += [415] if route.upload_query else [413] if route.method == "post" else []
    return failures(*sorted(statuses))
