"""The whole API in OpenAPI 3.1, from the routes' own types."""

from collections import defaultdict
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from dstackd.core.api.errors import ErrorReply, ProblemsReply
from dstackd.core.api.openapi.components import describe_types
from dstackd.core.api.openapi.operations import as_json, describe_route
from dstackd.core.api.openapi.other_paths import OTHER_REPLIES, describe_other_paths
from dstackd.core.api.openapi.texts import FAILURES, INTRODUCTION, TAGS
from dstackd.core.api.routes import Route
from dstackd.core.api.wire import Json

_TOKEN = {"type": "http", "scheme": "bearer", "description": "One of a user's tokens."}


def describe_api(routes: Sequence[Route]) -> Json:
    requests = {route.path: model for route in routes if (model := route.upload_query or route.body)}
    replies = {route.path: route.reply or Json for route in routes if route.reply is not NoReturn}
    components = describe_types(
        requests=requests, replies=replies | OTHER_REPLIES | {"error": ErrorReply, "problems": ProblemsReply}
    )
    paths: defaultdict[str, Json] = defaultdict(dict)
    for route in routes:
        paths[route.path][route.method] = describe_route(route, components)
    paths |= describe_other_paths(components.replies)
    responses = {
        name: {
            "description": meaning,
            **as_json(components.replies["problems" if status == 422 else "error"]),
        }
        for status, (name, meaning) in FAILURES.items()
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "dstackd", "version": version("dstackd"), "description": INTRODUCTION},
        "security": [{"token": []}],
        "tags": [{"name": name, "description": text} for name, text in TAGS.items()],
        "paths": paths,
        "components": {
            "securitySchemes": {"token": _TOKEN},
            "responses": responses,
            "schemas": components.used_by([paths, responses]),
        },
    }
