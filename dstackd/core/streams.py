"""Byte streams, be they asyncio's or asyncssh's."""

from typing import Protocol

import asyncssh

PIECE_BYTES = 256 * 1024
BROKEN = (OSError, EOFError, asyncssh.Error)  # What a stream raises when its other end has gone.
# Ciphers that OpenSSL does in one call for each packet. OpenSSH has had them since 6.2.
FAST_CIPHERS = ("aes128-gcm@openssh.com", "aes256-gcm@openssh.com")


class Reader(Protocol):
    async def read(self, n: int = ...) -> bytes: ...

    async def readexactly(self, n: int) -> bytes: ...


class Writer(Protocol):
    def write(self, data: bytes) -> None: ...

    def write_eof(self) -> None: ...

    async def drain(self) -> None: ...

    def close(self) -> None: ...


async def copy(reader: Reader, writer: Writer) -> None:
    """Up to the end of the stream, which is passed on too."""
    while data := await reader.read(PIECE_BYTES):
        writer.write(data)
        await writer.drain()
    writer.write_eof()
