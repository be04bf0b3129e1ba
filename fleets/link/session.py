import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from uuid import UUID

from fleets.agent.protocol import (
    OUTPUT_WINDOW_BYTES,
    PIECE_WINDOW,
    FrameDecoder,
    ProtocolError,
    ToAgent,
    encode_frame,
)
from fleets.link import wire
from fleets.link.channel import Channel, HostError, describe_os_error
from fleets.link.reports import Fetch, Output, Report, read_report

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Closed:
    """A session's last news."""

    why: str


class Session:
    """One connection to one agent, for any thread. No call waits, so a hung host holds up no other."""

    def __init__(
        self, instance_id: UUID, channel: Channel, deliver: Callable[["Session", Report | Closed], None]
    ) -> None:
        self.instance_id = instance_id
        self.channel = channel
        self.heard_at = time.monotonic()
        self.blob_hashes: frozenset[str] = frozenset()  # What the agent may fetch.
        self._pieces_owed = self._unacknowledged_bytes = 0
        self._has_heard = False
        self._deliver = deliver
        self._outbox: asyncio.Queue[tuple[ToAgent, bytes]] = asyncio.Queue()
        self._running = wire.start(self._run())

    def send(self, message: ToAgent, payload: bytes = b"") -> None:
        wire.call_soon(lambda: self._outbox.put_nowait((message, payload)))

    def close(self) -> None:
        self._running.cancel()

    def explain(self, cause: str) -> str:
        return f"{'The connection to the agent' if self._has_heard else self.channel.step} failed. {cause}"

    async def _run(self) -> None:
        cause, writing = "The connection was closed.", None
        try:
            await self.channel.open()
            writing = asyncio.create_task(self._write())
            await self._read()
        except HostError as error:
            cause = str(error)
        except OSError as error:
            cause = describe_os_error(error)
        except ProtocolError as error:
            cause = f"The agent's output is garbled, as by a shell profile that goes on printing: {error}."
        except Exception:
            logger.exception("The session with instance %s crashed", self.instance_id)
            cause = "The server's log says why."
        finally:
            self._deliver(self, Closed(self.explain(cause)))
            if writing is not None:
                writing.cancel()
            self.channel.close()

    async def _read(self) -> None:
        decoder = FrameDecoder()
        while True:
            for message, payload in decoder.feed(await self.channel.receive()):
                self.heard_at, self._has_heard = time.monotonic(), True
                report = read_report(message, payload)
                self._count_against_windows(report)
                self._deliver(self, report)

    def _count_against_windows(self, report: Report) -> None:
        """An agent that went beyond them would fill the server's memory."""
        self._pieces_owed += isinstance(report, Fetch)
        self._unacknowledged_bytes += report.size if isinstance(report, Output) else 0
        if self._pieces_owed > PIECE_WINDOW:
            raise ProtocolError("it asks for more pieces than its window holds")
        if self._unacknowledged_bytes > OUTPUT_WINDOW_BYTES:
            raise ProtocolError("it sends more output than its window holds")

    async def _write(self) -> None:
        with suppress(HostError, OSError):  # The reader meets the same end, and reports it.
            while True:
                message, payload = await self._outbox.get()
                self._pieces_owed -= message["type"] == "piece"
                self._unacknowledged_bytes -= message["size"] if message["type"] == "ack" else 0
                await self.channel.send(encode_frame(message, payload))
