"""Passing a replica's answer on to the client."""

import asyncio
from contextlib import suppress

from dstackd.core.streams import PIECE_BYTES
from runs.proxy.callers import Caller
from runs.proxy.connections import Broken, Connection
from runs.proxy.failures import Headers
from runs.proxy.headers import to_client
from runs.proxy.routes import Route

WEBSOCKET = [(b"connection", b"Upgrade"), (b"upgrade", b"websocket")]


async def relay(connection: Connection, caller: Caller, route: Route) -> None:
    """Raises `Broken`."""
    answer = connection.answer
    headers = to_client(answer, caller, route)
    if answer.status == 101:
        await _tunnel(connection, caller, headers)
        return
    await caller.begin(answer.status, headers)
    is_last = False
    while not is_last:
        data = await connection.read()
        is_last = answer.is_complete
        await caller.write(data, is_last=is_last)


async def _tunnel(connection: Connection, caller: Caller, headers: Headers) -> None:
    """Frames pass unread, so subprotocols, compression and close codes are the two ends' own business."""
    client = caller.open_tunnel()

    async def pass_up() -> None:
        while data := await client.read(PIECE_BYTES):
            await connection.write(data)
        connection.close()

    upward = asyncio.create_task(pass_up())
    try:
        lines = [b"HTTP/1.1 101 Switching Protocols", *map(b": ".join, WEBSOCKET + headers), b"", b""]
        await caller.write_to_tunnel(b"\r\n".join(lines))
        with suppress(Broken):
            while connection.answer.has_more:
                await caller.write_to_tunnel(await connection.read())
    finally:
        upward.cancel()
        caller.close_tunnel()
