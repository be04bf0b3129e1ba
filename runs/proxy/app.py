"""The ASGI application under `/proxy/`. The first request loads and starts it."""

import asyncio
import re
from contextlib import suppress

from django.db import DatabaseError, InterfaceError
from uvicorn._types import ASGIReceiveCallable, ASGISendCallable, HTTPScope

from dstackd.core.api.errors import error_body
from runs.proxy.callers import Caller
from runs.proxy.chat import Models
from runs.proxy.connections import Broken
from runs.proxy.failures import Failure
from runs.proxy.front import Front
from runs.proxy.services import serve_service

_SERVICE = re.compile(rb"/proxy/services/([\w-]+)/([\w-]+)(/.*|)")
_MODELS = re.compile(rb"/proxy/models/([\w-]+)/+(models|chat/completions)/?")


class ProxyApplication:
    def __init__(self) -> None:
        self._front = Front()
        self._models = Models(self._front)
        self._farewell = asyncio.create_task(self._leave_at_the_end())

    async def __call__(self, scope: HTTPScope, receive: ASGIReceiveCallable, send: ASGISendCallable) -> None:
        caller = Caller(scope, receive, send)
        try:
            if caller.watch():
                await self._answer(caller)
            else:
                caller.hang_up()
        except (asyncio.CancelledError, Broken):
            caller.hang_up()

    async def _answer(self, caller: Caller) -> None:
        try:
            await self._dispatch(caller, caller.scope["raw_path"])
        except Failure as failure:
            body = error_body(failure.message)
            if caller.scope["path"].startswith("/proxy/models/"):  # Where OpenAI's clients look.
                body["error"] = {"message": failure.message, "type": "proxy_error", "code": failure.status}
            await caller.reply(failure.status, body, failure.headers)

    async def _dispatch(self, caller: Caller, raw_path: bytes) -> None:
        if caller.wants_upgrade and caller.body_size != 0:
            # The HTTP parser stops at the end of such a request's head.
            message = "A request with a body cannot ask for an `Upgrade`. Set the client to HTTP/1.1."
            raise Failure(400, message, [(b"connection", b"close")])
        if match := _SERVICE.fullmatch(raw_path):
            await serve_service(self._front, caller, match[1].decode(), match[2].decode(), match[3])
        elif match := _MODELS.fullmatch(raw_path):
            serve = self._models.serve_list if match[2] == b"models" else self._models.serve_chat
            await serve(caller, match[1].decode())
        else:
            raise Failure(
                404,
                "The proxy serves /proxy/services/<project>/<run>/, "
                "and `models` and `chat/completions` under /proxy/models/<project>/.",
            )

    async def _leave_at_the_end(self) -> None:
        """The event loop cancels its tasks once the server has stopped, and waits for them."""
        try:
            await asyncio.Event().wait()
        finally:
            with suppress(DatabaseError, InterfaceError):
                await self._front.routes.leave()
            await self._front.traffic.flush()
