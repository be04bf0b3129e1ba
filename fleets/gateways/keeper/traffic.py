"""Takes each request from nginx to a replica: checks its token, counts it, and passes the bytes on."""

import asyncio
import hashlib
import select
import time
from contextlib import suppress

from . import models
from .folder import Folder
from .messages import Answer, Head
from .nginx_config import SITE_HEADER
from .pools import Pool
from .protocol import Plan
from .tunnels import Line, Tunnel

PIECE_BYTES = 256 * 1024


class Traffic:
    def __init__(self, folder: Folder, nginx_port: int) -> None:
        self.pools: dict[str, Pool] = {}
        self.in_flight = 0
        self._folder, self._nginx_port = folder, nginx_port
        self._digests: set[str] = set()
        self._project, self._wake_seconds = "", 0.0

    def follow(self, plan: Plan) -> None:
        self._digests = set(plan["token_digests"])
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
        if site_id == "models":
            self._require_token(head)
            request = await models.route(head, reader, (it.site for it in self.pools.values()), self._project)
            answers, requests = await asyncio.open_connection("127.0.0.1", self._nginx_port)
            await _exchange(request, reader, writer, Line(answers, requests, requests.transport.abort))
            return
        if (pool := self.pools.get(site_id)) is None:
            raise Answer(404, "This gateway has no service at that address.")
        if pool.site["auth"]:
            self._require_token(head)
        if self._has_token(head):  # Any other is the service's own business.
            head.remove("Authorization")
        pool.count_request()
        await self._deliver(pool, head, reader, writer)

    def _has_token(self, head: Head) -> bool:
        scheme, _, token = head.get("Authorization").partition(" ")
        digest = hashlib.sha256(token.strip().encode("latin-1")).hexdigest()
        return scheme.lower() == "bearer" and digest in self._digests

    def _require_token(self, head: Head) -> None:
        if not head.get("Authorization"):
            raise Answer(401, "Send your dstackd token, as `Authorization: Bearer TOKEN`.")
        if not self._has_token(head):
            raise Answer(403, "That is not the token of a member of the service's project.")

    async def _deliver(
        self, pool: Pool, head: Head, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        tried: set[Tunnel] = set()
        while tunnel := pool.least_busy(besides=tried) or (None if tried else await self._wait(pool, writer)):
            tried.add(tunnel)
            tunnel.in_flight += 1
            try:
                if (line := await tunnel.open()) is None:
                    continue
                if await _exchange(bytes(head), reader, writer, line):
                    return
            finally:
                tunnel.in_flight -= 1
            # A container's published port accepts a connection even if nothing listens behind it.
            if not head.may_be_repeated:
                raise Answer(502, "The replica closed the connection without an answer.")
        raise Answer(503, f"Service '{pool.site['name']}' has no ready replica. {pool.why_none()}")

    async def _wait(self, pool: Pool, writer: asyncio.StreamWriter) -> Tunnel | None:
        deadline = time.monotonic() + self._wake_seconds
        pool.waiting += 1
        try:
            while (tunnel := pool.least_busy(besides=())) is None and time.monotonic() < deadline:
                if _has_left(writer) or pool.site["id"] not in self.pools:
                    break
                await asyncio.sleep(0.1)
            return tunnel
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
