"""Takes each request from nginx to a replica: checks its token, counts it, and passes the bytes on."""

import asyncio
import math
import select
import time
from contextlib import suppress

from . import models
from .credentials import HINT_LENGTH, digest_of, words_of
from .folder import Folder
from .messages import Answer, Head
from .nginx_config import SITE_HEADER
from .pools import Pool
from .protocol import Plan
from .tunnels import OPEN_SECONDS, PROMPT_SECONDS, Line, Tunnel

PIECE_BYTES = 256 * 1024
MAX_SENDINGS = 3  # A request that crashes replicas must not reach them all.
MAX_WAITING = 1000  # For one service.


class Traffic:
    def __init__(self, folder: Folder, nginx_port: int) -> None:
        self.pools: dict[str, Pool] = {}
        self.in_flight = 0
        self._folder, self._nginx_port = folder, nginx_port
        self._expiries: dict[str, float] = {}  # Of the admitted tokens, by digest.
        self._hints: set[str] = set()
        self._project, self._wake_seconds = "", 0.0

    def follow(self, plan: Plan) -> None:
        expiries = plan.get("token_expiries", {})  # A plan that an earlier release stored has none.
        self._expiries = {digest: expiries.get(digest, math.inf) for digest in plan["token_digests"]}
        self._hints = set(plan["token_hints"])
        self._project, self._wake_seconds = plan["project"], plan["wake_seconds"]
        pools = {site["id"]: self.pools.get(site["id"]) or Pool(site) for site in plan["sites"]}
        for withdrawn in self.pools.keys() - pools.keys():
            self.pools[withdrawn].close()
        self.pools = pools
        for site in plan["sites"]:
            pools[site["id"]].follow(site, self._folder)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.in_flight += 1
        try:
            with suppress(OSError, EOFError, asyncio.LimitOverrunError):
                try:
                    await self._serve(Head.parse(await reader.readuntil(b"\r\n\r\n")), reader, writer)
                except Answer as answer:
                    writer.write(bytes(answer))
                    writer.write_eof()
                    while await reader.read(PIECE_BYTES):  # With a body unread, nginx would see a reset.
                        pass
                writer.close()
                await writer.wait_closed()
        finally:
            writer.close()
            self.in_flight -= 1

    async def _serve(self, head: Head, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        site_id = head.get(SITE_HEADER)
        head.remove(SITE_HEADER)
        head.remove_claims_of_origin()
        if site_id == "models":
            self._require_token(head)
            request = await models.route(head, reader, self.pools.values(), self._project)
            answers, requests = await asyncio.open_connection("127.0.0.1", self._nginx_port)
            await _exchange(request, reader, writer, Line(answers, requests, requests.transport.abort))
            return
        if (pool := self.pools.get(site_id)) is None:
            raise Answer(404, "This gateway has no service at that address.")
        if pool.site["auth"]:
            self._require_token(head)
        for key in filter(None, (limit["header"] for limit in pool.site["limits"])):
            if head.count(key) > 1:  # The service might read another than the one that nginx has counted.
                raise Answer(400, f"Send the header `{key}` only once. A rate limit counts by it.")
        if any(digest_of(word)[:HINT_LENGTH] in self._hints for word in words_of(head.get("Authorization"))):
            head.remove("Authorization")  # Any other is the service's own business.
        pool.count_request()
        await self._deliver(pool, head, reader, writer)

    def _has_token(self, head: Head) -> bool:
        scheme, _, token = head.get("Authorization").partition(" ")
        # Any other blank would make it a new key for a rate limit.
        return scheme.lower() == "bearer" and time.time() < self._expiries.get(digest_of(token.strip(" ")), 0)

    def _require_token(self, head: Head) -> None:
        if not head.get("Authorization"):
            raise Answer(401, "Send your dstackd token, as `Authorization: Bearer TOKEN`.")
        if not self._has_token(head):
            raise Answer(403, "That is not the token of a member of the service's project.")

    async def _deliver(
        self, pool: Pool, head: Head, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        if not pool.is_ready:
            await self._wait(pool, writer)
        tried: set[Tunnel] = set()
        hurried: set[Tunnel] = set()
        hang_ups = 0
        while hang_ups < (MAX_SENDINGS if head.may_be_repeated else 1):
            if (tunnel := pool.least_busy(besides=tried)) is None:
                break
            may_hurry = tunnel not in hurried and pool.has_prompt(besides={*tried, tunnel})
            tunnel.in_flight += 1
            try:
                if line := await tunnel.open(PROMPT_SECONDS if may_hurry else OPEN_SECONDS):
                    if await _exchange(bytes(head), reader, writer, line):
                        return
                    hang_ups += 1  # A container's published port does that if nothing listens behind it.
            finally:
                tunnel.in_flight -= 1
            # One that was only slow gets its full time if the others fail.
            (hurried if line is None and may_hurry and tunnel.is_silent else tried).add(tunnel)
        if hang_ups:
            raise Answer(502, "The replica closed the connection without an answer.")
        raise Answer(503, f"Service '{pool.site['name']}' has no ready replica. {pool.why_none()}")

    async def _wait(self, pool: Pool, writer: asyncio.StreamWriter) -> None:
        if pool.waiting >= MAX_WAITING:
            name = pool.site["name"]
            raise Answer(
                503, f"{MAX_WAITING:,} requests wait for service '{name}' already. {pool.why_none()}"
            )
        deadline = time.monotonic() + self._wake_seconds
        pool.waiting += 1
        try:
            while not pool.is_ready and pool.is_worth_waiting_for and time.monotonic() < deadline:
                if _has_left(writer) or pool.site["id"] not in self.pools:
                    break
                await asyncio.sleep(0.1)
        finally:
            pool.waiting -= 1


async def _exchange(
    first: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, line: Line
) -> bool:
    """Pass bytes both ways until either side ends. False: the far side did, without a word."""
    has_answered = False

    async def send() -> None:
        with suppress(OSError):
            while data := await reader.read(PIECE_BYTES):
                if not line.writer.is_closing():  # It may answer without reading all.
                    line.writer.write(data)
                    with suppress(OSError):
                        await line.writer.drain()

    async def receive() -> None:
        nonlocal has_answered
        with suppress(OSError):
            while data := await line.reader.read(PIECE_BYTES):
                has_answered = True
                writer.write(data)
                await writer.drain()

    line.writer.write(first)
    sending, receiving = asyncio.create_task(send()), asyncio.create_task(receive())
    try:
        while not (sending.done() or receiving.done() or _has_left(writer)):
            await asyncio.wait([sending, receiving], timeout=1, return_when=asyncio.FIRST_COMPLETED)
        return has_answered or _has_left(writer)
    finally:
        line.close()
        sending.cancel()
        receiving.cancel()
        await asyncio.wait([sending, receiving])


def _has_left(client: asyncio.StreamWriter) -> bool:
    """Reading would tell only after the whole body, which nobody may be taking."""
    if client.is_closing():
        return True
    poll = select.poll()
    poll.register(client.get_extra_info("socket"), select.POLLRDHUP)
    return bool(poll.poll(0))
