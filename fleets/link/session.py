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
        self, instance_id: UUID, channel: Channel, deliver: Callable[["Session", Report | Closed], None]
    ) -> None:
        self.instance_id = instance_id
        self.channel = channel
        self.heard_at = time.monotonic()
        self._has_heard = False
        self._deliver = deliver
        self._outbox: SimpleQueue[ToAgent | None] = SimpleQueue()
        threading.Thread(target=self._run, name=f"read-{instance_id}", daemon=True).start()

    def send(self, message: ToAgent) -> None:
        self._outbox.put(message)

    def close(self) -> None:
        self._outbox.put(None)
        self.channel.abort()

    def explain(self, cause: str) -> str:
        return f"{'The connection to the agent' if self._has_heard else self.channel.step} failed. {cause}"

    def _run(self) -> None:
        try:
            self.channel.open()
            threading.Thread(target=self._write, name=f"write-{self.instance_id}", daemon=True).start()
            self._read()
        except HostError as error:
            cause = str(error)
        except OSError as error:
            cause = f"{error.strerror or str(error).capitalize()}."
        except ProtocolError as error:
            cause = f"The agent's output is garbled, as by a shell profile that goes on printing: {error}."
        except Exception:
            logger.exception("The session with instance %s crashed", self.instance_id)
            cause = "The server's log says why."
        self._deliver(self, Closed(self.explain(cause)))
        self.close()
        self.channel.close()

    def _read(self) -> None:
        decoder = FrameDecoder()
        while True:
            for message, payload in decoder.feed(self.channel.receive()):
                self.heard_at, self._has_heard = time.monotonic(), True
                self._deliver(self, read_report(message, payload))

    def _write(self) -> None:
        with suppress(HostError, OSError):  # The reader meets the same end, and reports it.
            while (message := self._outbox.get()) is not None:
                self.channel.send(encode_frame(message))
