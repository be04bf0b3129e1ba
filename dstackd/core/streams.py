"""Byte streams, be they asyncio's or asyncssh's."""

import asyncio

import asyncssh

PIECE_BYTES = 256 * 1024
# What to ask of a reader. At any read asyncssh opens its whole window again, so small ones fill the memory.
WHOLE_BACKLOG = 2**30
BROKEN = (OSError, EOFError, asyncssh.Error)  # What a stream raises when its other end has gone.
# Ciphers that OpenSSL does in one call for each packet. OpenSSH has had them since 6.2.
FAST_CIPHERS = ("aes128-gcm@openssh.com", "aes256-gcm@openssh.com")


Reader = asyncio.StreamReader | asyncssh.SSHReader[bytes]
Writer = asyncio.StreamWriter | asyncssh.SSHWriter[bytes]


async def copy(reader: Reader, writer: Writer) -> None:
    """Up to the end of the stream, which is passed on too."""
    while data := await reader.read(WHOLE_BACKLOG):
        writer.write(data)
        await writer.drain()
    writer.write_eof()


def abort(writer: Writer) -> None:
    """Closing would wait until the other end has read everything, which it may never do."""
    (writer.transport if isinstance(writer, asyncio.StreamWriter) else writer.channel).abort()
