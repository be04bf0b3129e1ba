"""The web role's ASGI application: Django, on a fixed pool of threads.

Django's own ASGI handler starts a thread for each request, and with it a database connection. Here the
threads last, and so do their connections. A body is read before a thread is taken, so slow
clients hold none.
"""

import asyncio
import io
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from pydantic_core import to_json
from uvicorn._types import ASGIReceiveCallable, ASGISendCallable, HTTPScope

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "dstackd.settings")
_django = get_wsgi_application()

from dstackd.core.api.errors import too_large_body  # noqa: E402  # It needs Django to be set up.

Headers = list[tuple[bytes, bytes]]
Reply = tuple[int, Headers, bytes]

_threads = ThreadPoolExecutor(settings.WEB_THREADS, thread_name_prefix="web")


async def application(scope: HTTPScope, receive: ASGIReceiveCallable, send: ASGISendCallable) -> None:
    limit = settings.DATA_UPLOAD_MAX_MEMORY_SIZE
    # The HTTP parser has checked that it is a number. A client that waits for leave to send is spared it.
    announced = int(dict(scope["headers"]).get(b"content-length", 0))
    body = bytearray()
    while max(announced, len(body)) <= limit:
        message = await receive()
        if message["type"] != "http.request":
            return
        body += message["body"]
        if not message["more_body"]:
            break
    if max(announced, len(body)) > limit:
        status, headers, content = (
            413,
            [(b"content-type", b"application/json")],
            to_json(too_large_body(limit)),
        )
    else:
        status, headers, content = await asyncio.wrap_future(
            _threads.submit(_call_django, scope, bytes(body))
        )
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": content})


def _call_django(scope: HTTPScope, body: bytes) -> Reply:
    started: list[Any] = []
    response = _django(_environ(scope, body), lambda *arguments: started.extend(arguments))  # type: ignore[arg-type]
    try:
        content = b"".join(response)
    finally:
        response.close()
    status_line, headers = started
    encoded = [(name.lower().encode("latin-1"), value.strip().encode("latin-1")) for name, value in headers]
    return int(status_line[:3]), encoded, content


def _environ(scope: HTTPScope, body: bytes) -> dict[str, Any]:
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
        "CONTENT_LENGTH": str(len(body)),
        "SERVER_NAME": server_name,
        "SERVER_PORT": str(server_port),
        "SERVER_PROTOCOL": f"HTTP/{scope['http_version']}",
        "REMOTE_ADDR": scope["client"][0] if scope["client"] else "",
        "wsgi.url_scheme": scope["scheme"],
        "wsgi.input": io.BytesIO(body),
        "wsgi.errors": sys.stderr,
    }
