import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from uuid import UUID

from fleets.agent.protocol import PIECE_WINDOW, FrameDecoder, ProtocolError, ToAgent, encode_frame
from fleets.link.channel import Channel, HostError
from fleets.link.reports import Fetch, Report, read_report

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
        self.blob_hashes: frozenset[str] = frozenset()  # What the agent may fetch.
        self._window = threading.Semaphore(PIECE_WINDOW)
        self._has_heard = False
        self._deliver = deliver
        self._outbox: SimpleQueue[tuple[ToAgent, bytes] | None] = SimpleQueue()
        threading.Thread(target=self._run, name=f"read-{instance_id}", daemon=True).start()

    def send(self, message: ToAgent, payload: bytes = b"") -> None:
        self._outbox.put((message, payload))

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
                report = read_report(message, payload)
                # Otherwise an agent that asks and does not read would fill the server's memory.
                if isinstance(report, Fetch) and not self._window.acquire(blocking=False):
                    raise ProtocolError("it asks for more pieces than its window holds")
                self._deliver(self, report)

    def _write(self) -> None:
        with suppress(HostError, OSError):  # The reader meets the same end, and reports it.
            while (frame := self._outbox.get()) is not None:
                if frame[0]["type"] == "piece":
                    self._window.release()
                self.channel.send(encode_frame(*frame))
