import logging
import threading
from queue import SimpleQueue

from django.db import DatabaseError, InterfaceError, connection

from fleets.blobs import read_piece
from fleets.link.reports import Fetch
from fleets.link.session import Session

logger = logging.getLogger(__name__)


class Feeder:
    """Answers agents' requests for pieces of blobs, in order, on a thread that no report waits for."""

    def __init__(self) -> None:
        self._requests: SimpleQueue[tuple[Session, Fetch] | None] = SimpleQueue()

    def start(self) -> None:
        threading.Thread(target=self._run, name="feeder", daemon=True).start()

    def put(self, session: Session, fetch: Fetch) -> None:
        self._requests.put((session, fetch))

    def stop(self) -> None:
        self._requests.put(None)

    def _run(self) -> None:
        while request := self._requests.get():
            session, fetch = request
            try:
                is_allowed = fetch.hash in session.blob_hashes
                session.send({"type": "piece"}, read_piece(fetch.hash, fetch.offset) if is_allowed else b"")
            except Exception as error:
                is_outage = isinstance(error, DatabaseError | InterfaceError)
                logger.warning("A blob cannot be read: %s", error, exc_info=not is_outage)
                connection.close()
                session.close()  # The next agent asks again.
        connection.close()
