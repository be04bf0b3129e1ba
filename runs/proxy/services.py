"""`/proxy/services/<project>/<run>/…`"""

from runs.proxy.callers import Caller
from runs.proxy.connections import Request
from runs.proxy.front import Front
from runs.proxy.headers import to_service
from runs.proxy.isolation import answer_preflight
from runs.proxy.relaying import WEBSOCKET, relay

SMALL_BODY_BYTES = 64 * 1024  # It is read before a replica is chosen, and kept in case of a second try.


async def serve_service(front: Front, caller: Caller, project: str, name: str, path: bytes) -> None:
    """`path` is what follows the run's name, as the client wrote it."""
    route = await front.routes.find(project, name)
    configuration = route.record.configuration
    query = b"?" + caller.scope["query_string"] if caller.scope["query_string"] else b""
    if not path:
        await caller.reply(308, {}, [(b"location", route.prefix + b"/" + query)])
        return
    if not configuration.auth and (permission := answer_preflight(caller)):
        await caller.reply(200, {}, permission)
        return
    authorization = await front.admit(caller, route, path)
    target = (path if configuration.strip_prefix else route.prefix + path) + query
    headers = to_service(caller, route, authorization=authorization)
    request = Request(caller.method, target, headers, size=caller.body_size)
    if caller.wants_upgrade and caller.headers[b"upgrade"].lower() == b"websocket":
        request.headers, request.is_upgrade = headers + WEBSOCKET, True
    if request.size is None or request.size > SMALL_BODY_BYTES:
        request.body = caller.pieces()
    elif request.size:
        request.body = await caller.read(SMALL_BODY_BYTES)
    async with front.deliver(route, request) as connection:
        await relay(connection, caller, route)
