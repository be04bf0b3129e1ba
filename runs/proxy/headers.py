"""The headers that pass between a client and a service."""

from collections.abc import Iterable

from runs.proxy import isolation
from runs.proxy.callers import Caller
from runs.proxy.connections import Answer
from runs.proxy.failures import Headers
from runs.proxy.routes import Route

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade".split()
)
_NOT_TO_SERVICE = _HOP_BY_HOP | {b"authorization", b"content-length", b"expect", b"host"}
_NOT_TO_CLIENT = _HOP_BY_HOP | isolation.ORIGIN_WIDE_HEADERS | {b"date"}  # uvicorn adds its own date.
_CLAIMS_OF_ORIGIN = (b"x-forwarded-", b"x-real-ip", b"forwarded")


def to_service(caller: Caller, route: Route, *, authorization: bytes | None = None) -> Headers:
    host = caller.headers.get(b"host", b"localhost")
    address = caller.address.encode("latin-1")
    headers = [
        (b"host", host),
        (b"x-forwarded-for", address),
        (b"x-real-ip", address),
        (b"x-forwarded-host", host),
        (b"x-forwarded-proto", caller.scope["scheme"].encode()),
    ]
    if route.record.configuration.strip_prefix:
        headers.append((b"x-forwarded-prefix", route.prefix))
    if authorization is not None:
        headers.append((b"authorization", authorization))
    dropped = _NOT_TO_SERVICE | _named_by_connection(caller.scope["headers"])
    for name, value in caller.scope["headers"]:
        # Some servers read `_` as `-`.
        if name in dropped or name.replace(b"_", b"-").startswith(_CLAIMS_OF_ORIGIN):
            continue
        if name != b"cookie" or (value := isolation.without_admin_cookies(value)):
            headers.append((name, value))
    return headers


def to_client(answer: Answer, caller: Caller, route: Route) -> Headers:
    dropped = _NOT_TO_CLIENT | _named_by_connection(answer.headers)
    if answer.status in (101, 204, 304):
        dropped |= {b"content-length"}
    headers = []
    for name, value in answer.headers:
        if name == b"set-cookie":
            headers += [(name, cookie) for cookie in isolation.confine_cookie(value, route.prefix)]
        elif name == b"location" and route.record.configuration.strip_prefix:
            headers.append((name, _under_prefix(value, caller, route.prefix)))
        elif name not in dropped:
            headers.append((name, value))
    return isolation.confine_page(headers, caller, is_open=not route.record.configuration.auth)


def _named_by_connection(headers: Iterable[tuple[bytes, bytes]]) -> set[bytes]:
    return {
        word.strip() for name, value in headers if name == b"connection" for word in value.lower().split(b",")
    }


def _under_prefix(location: bytes, caller: Caller, prefix: bytes) -> bytes:
    """For a service that does not know where it is mounted."""
    host = caller.headers.get(b"host", b"localhost")
    for origin in (b"", b"http://" + host, b"https://" + host):
        path = location[len(origin) :]
        if location.startswith(origin + b"/") and not path.startswith((b"//", b"/proxy/")):
            return prefix + path
    return location
