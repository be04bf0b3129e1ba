"""Keeps services, which share the server's address, away from its admin.

Their pages get an origin of their own: in a sandbox, or under a host name at which there is no admin.
"""

from django.conf import settings

from runs.proxy.callers import Caller
from runs.proxy.failures import Headers
from runs.proxy.hosts import is_services_host

# A browser would apply these to the admin too.
ORIGIN_WIDE_HEADERS = frozenset(
    b"alt-svc clear-site-data nel report-to service-worker-allowed strict-transport-security".split()
)
_SANDBOX = b"sandbox allow-scripts allow-forms allow-popups allow-modals allow-downloads allow-pointer-lock"
_ALLOW_ORIGIN = b"access-control-allow-origin"
_ADMIN_COOKIES = (settings.SESSION_COOKIE_NAME.encode(), settings.CSRF_COOKIE_NAME.encode())


def confine_page(headers: Headers, caller: Caller, *, is_open: bool) -> Headers:
    if is_services_host(caller.headers.get(b"host", b"")):
        return headers
    if is_open and _is_from_sandbox(caller) and all(name != _ALLOW_ORIGIN for name, _ in headers):
        headers += [(_ALLOW_ORIGIN, b"null"), (b"access-control-expose-headers", b"*"), (b"vary", b"origin")]
    # Even in a sandbox, a script can show the admin's address over a false sign-in form.
    return [*headers, (b"content-security-policy", b"sandbox" if settings.SERVICES_HOST else _SANDBOX)]


def answer_preflight(caller: Caller) -> Headers | None:
    """To a sandboxed page its own service is foreign, so the browser asks first."""
    method = caller.headers.get(b"access-control-request-method")
    if caller.method != "OPTIONS" or method is None or not _is_from_sandbox(caller):
        return None
    return [
        (_ALLOW_ORIGIN, b"null"),
        (b"access-control-allow-methods", method),
        (b"access-control-allow-headers", caller.headers.get(b"access-control-request-headers", b"")),
        (b"access-control-max-age", b"600"),
    ]


def without_admin_cookies(header: bytes) -> bytes:
    return b";".join(pair for pair in header.split(b";") if not _is_admins(pair)).strip()


def confine_cookie(header: bytes, prefix: bytes) -> list[bytes]:
    """The cookie with a path under the service's own, or nothing if it has the name of an admin's."""
    pair, *attributes = header.split(b";")
    kept = [pair]
    for attribute in attributes:
        name, _, value = (part.strip() for part in attribute.partition(b"="))
        if name.lower() == b"path" and value.startswith(b"/"):
            is_inside = (value + b"/").startswith(prefix + b"/") and b".." not in value
            kept.append(b" Path=" + (value if is_inside else prefix + value.replace(b"..", b"")))
        elif name.lower() not in (b"path", b"domain"):
            kept.append(attribute)
    return [] if _is_admins(pair) else [b";".join(kept)]


def _is_admins(pair: bytes) -> bool:
    # A browser sends a cookie that has no name as its bare value.
    return pair.lstrip(b" \t=").partition(b"=")[0].strip() in _ADMIN_COOKIES


def _is_from_sandbox(caller: Caller) -> bool:
    """Any site can make such a page, so this is not granted where pages have a better home."""
    return caller.headers.get(b"origin") == b"null" and settings.SERVICES_HOST is None
