import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from uuid import UUID

from fleets.agent.protocol import FrameDecoder, ProtocolError, ToAgent, encode_frame
from fleets.link.channel import Channel, HostError
from fleets.link.reports import Report, read_report

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Closed:
    """A session's last news."""

    why: str


class Session:
    """One connection to one agent. Its own threads do all the waiting, so a hung host holds up no other."""

    def __init__(
        self,
        instance_id: UUID,
        connect: Callable[[], Channel],
        deliver: Callable[["Session", Report | Closed], None],
    ) -> None:
        self.instance_id = instance_id
        self.heard_at = time.monotonic()
        self._connect = connect
        self._deliver = deliver
        self._outbox: SimpleQueue[ToAgent | None] = SimpleQueue()
        self._channel: Channel | None = None
        self._closed = False
        threading.Thread(target=self._run, name=f"read-{instance_id}", daemon=True).start()

    def send(self, message: ToAgent) -> None:
        self._outbox.put(message)

    def close(self) -> None:
        self._closed = True
        self._outbox.put(None)
        if self._channel is not None:
            self._channel.close()

    def _run(self) -> None:
        try:
            self._channel = channel = self._connect()
            if self._closed:
                channel.close()
            threading.Thread(
                target=self._write, args=[channel], name=f"write-{self.instance_id}", daemon=True
            ).start()
            self._read(channel)
        except HostError as error:
            why = str(error)
        except (OSError, ProtocolError) as error:
            why = f"The connection to the agent failed: {error}"
        except Exception:
            logger.exception("The session with instance %s crashed", self.instance_id)
            why = "The connection to the agent failed. The server's log says why."
        self.close()
        self._deliver(self, Closed(why))

    def _read(self, channel: Channel) -> None:
        decoder = FrameDecoder()
        while True:
            frames = decoder.feed(channel.receive())
            self.heard_at = time.monotonic()
            for message, payload in frames:
                self._deliver(self, read_report(message, payload))

    def _write(self, channel: Channel) -> None:
        with suppress(OSError):  # The reader meets the same end, and reports it.
            while (message := self._outbox.get()) is not None:
                channel.send(encode_frame(message))
