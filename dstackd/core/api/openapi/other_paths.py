"""The paths that are not `Routes`: the server's own, and the proxy's."""

from collections.abc import Mapping
from typing import Literal

from typing_extensions import TypedDict

from dstackd.core.api.openapi.operations import PROJECT_PARAMETER, as_json, failures
from dstackd.core.api.wire import Json
from dstackd.core.specs.schemas import BOOLEAN, TEXT, JsonSchema


class HealthReply(TypedDict):
    status: Literal["running"]


class ReadinessReply(TypedDict):
    status: Literal["ready", "not ready"]
    checks: dict[str, Literal["ok", "failed", "unknown"]]
    """For `database`, `redis` and `beat`."""


class ServerInfoReply(TypedDict):
    server_version: str
    """The release of dstack whose protocol it speaks."""
    dstackd_version: str


class ServedModel(TypedDict):
    object: Literal["model"]
    id: str
    created: int
    owned_by: str


class ModelsReply(TypedDict):
    object: Literal["list"]
    data: list[ServedModel]


OTHER_REPLIES = {
    "health": HealthReply,
    "readiness": ReadinessReply,
    "info": ServerInfoReply,
    "models": ModelsReply,
}

_TOKEN_IF_ASKED: list[Json] = [{"token": []}, {}]
_MEMBERS = "Members of the project with at least the role `user`, or anyone if the service has `auth: false`."
_CHAT = {
    "type": "object",
    "description": "As in OpenAI's API. Other fields are passed on.",
    "required": ["model", "messages"],
    "properties": {
        "model": TEXT,
        "messages": {"type": "array", "items": {"type": "object"}},
        "stream": BOOLEAN,
    },
}


def describe_other_paths(replies: Mapping[str, JsonSchema]) -> Json:
    return _describe_server(replies) | _describe_proxy(replies)


def _describe_server(replies: Mapping[str, JsonSchema]) -> Json:
    def public(name: str, summary: str, responses: Json) -> Json:
        return _operation("server", name, summary, "Anyone, without a token.", responses) | {"security": []}

    def reply(name: str, meaning: str = "Done.") -> Json:
        return {"description": meaning, **as_json(replies[name])}

    health = {"200": reply("health"), **failures(503)}
    readiness = {"200": reply("readiness", "Ready."), "503": reply("readiness", "A part has failed.")}
    text = {"description": "Done.", "content": {"text/plain": {"schema": TEXT}}}
    metrics = _operation(
        "server",
        "metrics",
        "Get the metrics, for Prometheus",
        "Global admins, and the token `DSTACKD_PROMETHEUS_TOKEN`.",
        {"200": text, **failures(401, 403, 503)},
    )
    return {
        "/healthcheck": {"get": public("healthcheck", "Check that the server has its database", health)},
        "/readiness": {"get": public("readiness", "Check the database, Redis and beat", readiness)},
        "/metrics": {"get": metrics},
        "/api/server/get_info": {
            "post": public("get_info", "Get the server's version", {"200": reply("info")})
        },
    }


def _describe_proxy(replies: Mapping[str, JsonSchema]) -> Json:
    def proxied(name: str, summary: str, responses: Json, *parameters: Json) -> Json:
        operation = _operation("proxy", name, summary, _MEMBERS, responses | failures(401, 403, 404))
        return operation | {"security": _TOKEN_IF_ASKED, "parameters": [PROJECT_PARAMETER, *parameters]}

    relayed = {
        "200": {"description": "The service's own answer, which may be a stream."},
        "default": {"description": "The service's own, or 429, 502, 503 or 504 from the proxy."},
    }
    place = [{"name": name, "in": "path", "required": True, "schema": TEXT} for name in ("run_name", "path")]
    service = {
        method: proxied(f"service_{method}", "Call a service, by HTTP or WebSocket", relayed, *place)
        for method in ("get", "post")
    }
    models = proxied(
        "models", "List the models", {"200": {"description": "Done.", **as_json(replies["models"])}}
    )
    chat = proxied("chat", "Chat with a model", relayed) | {
        "requestBody": {"required": True, **as_json(_CHAT)}
    }
    return {
        "/proxy/services/{project_name}/{run_name}/{path}": {
            "description": "Any method, body and path is passed on.",
            **service,
        },
        "/proxy/models/{project_name}/models": {"get": models},
        "/proxy/models/{project_name}/chat/completions": {"post": chat},
    }


def _operation(tag: str, name: str, summary: str, callers: str, responses: Json) -> Json:
    return {
        "operationId": f"{tag}_{name}",
        "tags": [tag],
        "summary": summary,
        "description": f"{summary}.\n\n**For:** {callers}",
        "responses": responses,
    }
