"""`/proxy/models/<project>/`: the project's models, behind OpenAI's API."""

from typing import Any
from urllib.parse import quote

from pydantic_core import from_json

from runs.proxy import tgi
from runs.proxy.callers import Caller
from runs.proxy.chat_templates import Renderers
from runs.proxy.connections import Request
from runs.proxy.failures import Failure
from runs.proxy.front import Front
from runs.proxy.headers import to_service
from runs.proxy.relaying import relay
from runs.proxy.routes import Route
from runs.specs.chat_models import OpenAiModel, TgiModel

MAX_CHAT_BYTES = 32 * 2**20  # It is read whole, to find the model's name.


class Models:
    def __init__(self, front: Front) -> None:
        self._front, self._renderers = front, Renderers()

    async def serve_list(self, caller: Caller, project: str) -> None:
        _require_method(caller, "GET")
        await self._front.routes.refresh()
        routes = self._by_model(project, only_open=await self._refusal(caller, project) is not None)
        data = [
            {
                "object": "model",
                "id": name,
                "created": int(route.record.submitted_at.timestamp()),
                "owned_by": project,
            }
            for name, route in sorted(routes.items())
            if route.record.gateway_url is None
        ]
        await caller.reply(200, {"object": "list", "data": data})

    async def serve_chat(self, caller: Caller, project: str) -> None:
        _require_method(caller, "POST")
        routes = self._front.routes
        if routes.refresher.is_stale or not self._by_model(project):
            await routes.refresh()
        if all(route.record.configuration.auth for route in self._by_model(project).values()):
            await self._refusal(caller, project)  # Before the body is read.
        body = await caller.read(MAX_CHAT_BYTES)
        chat = _parse(body)
        if routes.refresher.is_stale or chat["model"] not in self._by_model(project):
            await routes.refresh()
        if (route := self._by_model(project).get(chat["model"])) is None:
            refusal = await self._refusal(caller, project)
            raise refusal or routes.missing(f"Project '{project}' has no model {chat['model'][:200]!r}.")
        model = route.record.configuration.model
        if isinstance(model, OpenAiModel):
            await self._ask_openai(caller, route, model, body)
        elif isinstance(model, TgiModel):
            await self._ask_tgi(caller, route, model, tgi.Chat.parse(chat))

    async def _ask_openai(self, caller: Caller, route: Route, model: OpenAiModel, body: bytes) -> None:
        path = quote(f"/{model.prefix.strip('/')}".rstrip("/") + "/chat/completions", safe="/%:@").encode()
        headers = to_service(caller, route, authorization=await self._front.admit(caller, route, path))
        async with self._front.deliver(route, Request("POST", path, headers, body, len(body))) as connection:
            await relay(connection, caller, route)

    async def _ask_tgi(self, caller: Caller, route: Route, model: TgiModel, chat: tgi.Chat) -> None:
        authorization = await self._front.admit(caller, route, chat.path)
        prompt = await self._renderers.render(route.record.run_id, model, chat.plain_messages())
        request = chat.to_request(prompt, model, to_service(caller, route, authorization=authorization))
        async with self._front.deliver(route, request) as connection:
            await tgi.translate(connection, caller, chat, model)

    async def _refusal(self, caller: Caller, project: str) -> Failure | None:
        """Why the caller is no member. It is raised unless the project has models for everyone."""
        try:
            await self._front.tokens.require_member(caller.headers.get(b"authorization", b""), project)
        except Failure as refusal:
            if not self._by_model(project, only_open=True):
                raise
            return refusal
        return None

    def _by_model(self, project: str, *, only_open: bool = False) -> dict[str, Route]:
        """Of several services with one model, the latest that is ready here."""
        routes = self._front.routes.by_project.get(project, {}).values()
        return {
            model.name: route
            for route in sorted(routes, key=_rank)
            if (model := route.record.configuration.model)
            and not (only_open and route.record.configuration.auth)
        }


def _rank(route: Route) -> tuple[object, ...]:
    return route.record.gateway_url is None, bool(route.replicas), route.can_wake, route.record.submitted_at


def _require_method(caller: Caller, method: str) -> None:
    if caller.method != method:
        raise Failure(405, f"This route takes {method}.", [(b"allow", method.encode())])


def _parse(body: bytes) -> dict[str, Any]:
    try:
        chat = from_json(body)
    except ValueError as error:
        raise Failure(400, f"The request's body is not JSON: {error}.") from None
    if not isinstance(chat, dict) or not isinstance(chat.get("model"), str):
        raise Failure(400, "The request needs `model`: one of the names that the route `models` lists.")
    return chat
