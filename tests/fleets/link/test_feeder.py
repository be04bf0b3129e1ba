import asyncio
import io
import socket
import zlib
from contextlib import closing
from queue import SimpleQueue
from uuid import uuid4

import pytest
from django.utils import timezone

from fleets.agent.protocol import (
    MAX_CHUNK_BYTES,
    OUTPUT_WINDOW_BYTES,
    PIECE_WINDOW,
    FrameDecoder,
    encode_frame,
)
from fleets.blobs import store_blob
from fleets.link.channel import HostError
from fleets.link.feeder import Feeder
from fleets.link.session import Closed, Session
from tests.support.code import digest


class PairedChannel:
    """The test is the agent, at the other end."""

    step = "Connecting"

    def __init__(self):
        self._socket, self.agent = socket.socketpair()
        self.agent.settimeout(30)

    async def open(self):
        self._reader, self._writer = await asyncio.open_connection(sock=self._socket)

    async def receive(self):
        if data := await self._reader.read(65536):
            return data
        raise HostError("The connection was closed.")

    async def send(self, data):
        self._writer.write(data)

    def close(self):
        self._writer.close()
        self.agent.close()

    def fetch(self, content):
        self.agent.sendall(encode_frame({"type": "fetch", "hash": digest(content), "offset": 0}))


@pytest.mark.django_db(transaction=True)
def test_a_host_gets_only_the_blobs_of_its_own_workloads():
    for content in (b"own", b"another's"):
        store_blob(io.BytesIO(content), digest(content), len(content), now=timezone.now())
    feeder, channel, decoder, frames = Feeder(), PairedChannel(), FrameDecoder(), []
    feeder.start()

    def deliver(session, report):
        feeder.stop() if isinstance(report, Closed) else feeder.put(session, report)

    with closing(Session(uuid4(), channel, deliver)) as session:
        session.blob_hashes = frozenset([digest(b"own")])
        channel.fetch(b"another's")
        channel.fetch(b"own")
        while len(frames) < 2:
            frames += decoder.feed(channel.agent.recv(65536))

    assert [payload for _, payload in frames] == [b"", b"own"]


def test_an_agent_that_asks_beyond_its_window_is_hung_up_on():
    channel, news = PairedChannel(), SimpleQueue()
    Session(uuid4(), channel, lambda _, report: news.put(report))

    for _ in range(PIECE_WINDOW + 1):
        channel.fetch(b"")

    *_, last = (news.get(timeout=30) for _ in range(PIECE_WINDOW + 1))
    assert "more pieces than its window" in last.why


def test_an_agent_that_prints_beyond_its_window_is_hung_up_on():
    channel, news = PairedChannel(), SimpleQueue()
    session = Session(uuid4(), channel, lambda _, report: news.put(report))

    def print_bytes(size):
        message = {"type": "output", "id": str(uuid4()), "offset": 0, "size": size}
        channel.agent.sendall(encode_frame(message, zlib.compress(bytes(size))))
        return news.get(timeout=30)

    for _ in range(OUTPUT_WINDOW_BYTES // MAX_CHUNK_BYTES):
        assert print_bytes(MAX_CHUNK_BYTES).size == MAX_CHUNK_BYTES
    session.send({"type": "ack", "size": 1})
    channel.agent.recv(65536)
    assert print_bytes(1).size == 1
    assert "more output than its window" in print_bytes(1).why
