"""The web role's ASGI application: the services' proxy, and Django on a fixed pool of threads.

Django's own ASGI handler starts a thread for each request, and with it a database connection. Here the
threads last, and so do the connections. A body is read before a thread is taken, so slow
clients hold none. An upload waits in a nameless temporary file, not in memory.
"""

import asyncio
import io
import os
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache
from tempfile import SpooledTemporaryFile
from typing import IO, Any, NamedTuple, TypeVar

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import FileResponse, StreamingHttpResponse
from pydantic_core import to_json
from uvicorn._types import ASGIReceiveCallable, ASGISendCallable, HTTPScope

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "dstackd.settings")
_django = get_wsgi_application()

# These need Django to be set up.
from dstackd.core.api.errors import error_body, too_large_body  # noqa: E402
from dstackd.core.connections import ConnectionPool  # noqa: E402
from runs.api.waiting import WAIT_KEY, Wait  # noqa: E402
from runs.proxy.hosts import is_services_host  # noqa: E402
from runs.uploads import too_large  # noqa: E402

Result = TypeVar("Result")
Headers = list[tuple[bytes, bytes]]

_UPLOAD_ROUTES = ("/files/upload_archive", "/repos/upload_code")
_FORM_BYTES = 64 * 1024  # Room for what surrounds the file in a multipart body.
_JSON = [(b"content-type", b"application/json")]

_threads = ThreadPoolExecutor(settings.WEB_THREADS, thread_name_prefix="web")
_connections = ConnectionPool(settings.WEB_THREADS)


class Reply(NamedTuple):
    status: int
    headers: Headers
    content: bytes | StreamingHttpResponse
    wait: Wait | None = None  # It is too early to answer: ask Django again once this is over.


async def application(scope: HTTPScope, receive: ASGIReceiveCallable, send: ASGISendCallable) -> None:
    if scope["path"].startswith("/proxy/") or is_services_host(dict(scope["headers"]).get(b"host", b"")):
        await _proxy()(scope, receive, send)
        return
    is_upload = scope["path"].endswith(_UPLOAD_ROUTES)
    reply = await (_answer_upload if is_upload else _answer)(scope, receive)
    if reply is not None and (wait := reply.wait):
        del reply  # A large run's is megabytes.
        reply = await _answer_after(wait, scope, receive, send)
    if reply is None:
        return
    try:
        await send({"type": "http.response.start", "status": reply.status, "headers": reply.headers})
        if isinstance(reply.content, bytes):
            await send({"type": "http.response.body", "body": reply.content})
        else:
            await _stream(reply.content, receive, send)
    finally:
        if not isinstance(reply.content, bytes):
            await _on_a_thread(reply.content.close)


async def _on_a_thread(function: Callable[..., Result], *arguments: object) -> Result:
    return await asyncio.wrap_future(_threads.submit(_connections.lend()(function), *arguments))


async def _stream(
    response: StreamingHttpResponse, receive: ASGIReceiveCallable, send: ASGISendCallable
) -> None:
    """Takes a thread only to make a part, so a slow client holds none."""
    gone = asyncio.ensure_future(receive())  # The body has been read, so only a disconnect can come.
    parts = iter(response)
    try:
        while not gone.done():
            part = await _on_a_thread(next, parts, None)
            await send({"type": "http.response.body", "body": part or b"", "more_body": part is not None})
            if part is None:
                break
    finally:
        gone.cancel()


@cache
def _proxy() -> Callable[[HTTPScope, ASGIReceiveCallable, ASGISendCallable], Awaitable[None]]:
    from runs.proxy.app import ProxyApplication  # A server without services never loads it.

    return ProxyApplication()


async def _answer(scope: HTTPScope, receive: ASGIReceiveCallable) -> Reply | None:
    limit = settings.DATA_UPLOAD_MAX_MEMORY_SIZE
    refusal = Reply(413, _JSON, to_json(too_large_body(limit)))
    return await _read_and_call(scope, receive, io.BytesIO(), limit, refusal)


async def _answer_upload(scope: HTTPScope, receive: ASGIReceiveCallable) -> Reply | None:
    # Without its body first, so that only those who may upload get to use the disk.
    trial = await _on_a_thread(_call_django, scope, io.BytesIO())
    if trial.status in (401, 403, 404):
        return trial
    limit = settings.UPLOAD_LIMIT_MIB * 2**20 + _FORM_BYTES
    refusal = Reply(400, _JSON, to_json(error_body(str(too_large()))))  # The client shows no words of a 413.
    with SpooledTemporaryFile(settings.FILE_UPLOAD_MAX_MEMORY_SIZE) as body:
        return await _read_and_call(scope, receive, body, limit, refusal)


async def _answer_after(
    wait: Wait, scope: HTTPScope, receive: ASGIReceiveCallable, send: ASGISendCallable
) -> Reply | None:
    from runs.api.watching import sit_out  # A server that nobody waits on never listens for runs.

    if not await sit_out(wait, receive, send):
        return None
    body = io.BytesIO()
    body.write(wait.last_look)
    return await _on_a_thread(_call_django, scope, body)


async def _read_and_call(
    scope: HTTPScope, receive: ASGIReceiveCallable, body: IO[bytes], limit: int, refusal: Reply
) -> Reply | None:
    """None: the client has gone."""
    # The HTTP parser has checked that it is a number. A client that waits for leave to send is spared it.
    announced = int(dict(scope["headers"]).get(b"content-length", 0))
    has_more = True
    while max(announced, body.tell()) <= limit:
        if not has_more:
            return await _on_a_thread(_call_django, scope, body)
        message = await receive()
        if message["type"] != "http.request":
            return None
        body.write(message["body"])
        has_more = message["more_body"]
    return refusal


def _call_django(scope: HTTPScope, body: IO[bytes]) -> Reply:
    started: list[Any] = []
    environ = _environ(scope, body)
    response = _django(environ, lambda *arguments: started.extend(arguments))  # type: ignore[arg-type]
    content: bytes | StreamingHttpResponse
    if isinstance(response, StreamingHttpResponse) and not isinstance(response, FileResponse):
        content = response
    else:
        with closing(response):
            content = b"".join(response)
    status_line, headers = started
    encoded = [(name.lower().encode("latin-1"), value.strip().encode("latin-1")) for name, value in headers]
    status = int(status_line[:3])
    return Reply(status, encoded, content, environ.get(WAIT_KEY) if status == 200 else None)


def _environ(scope: HTTPScope, body: IO[bytes]) -> dict[str, Any]:
    size = body.tell()
    body.seek(0)
    environ: dict[str, Any] = {}
    for raw_name, value in scope["headers"]:
        if b"_" in raw_name:
            continue  # WSGI would take it for the header that has a dash there.
        name = "HTTP_" + raw_name.decode("latin-1").upper().replace("-", "_")
        separator = "; " if name == "HTTP_COOKIE" else ","
        environ[name] = separator.join(filter(None, [environ.get(name), value.decode("latin-1")]))
    server_name, server_port = scope["server"] or ("localhost", 80)
    return environ | {
        "REQUEST_METHOD": scope["method"],
        "SCRIPT_NAME": "",
        "PATH_INFO": scope["path"].encode().decode("latin-1"),
        "QUERY_STRING": scope["query_string"].decode("latin-1"),
        "CONTENT_TYPE": environ.get("HTTP_CONTENT_TYPE", ""),
        "CONTENT_LENGTH": str(size),
        "SERVER_NAME": server_name,
        "SERVER_PORT": str(server_port),
        "SERVER_PROTOCOL": f"HTTP/{scope['http_version']}",
        "REMOTE_ADDR": scope["client"][0] if scope["client"] else "",
        "wsgi.url_scheme": scope["scheme"],
        "wsgi.input": body,
        "wsgi.errors": sys.stderr,
    }
