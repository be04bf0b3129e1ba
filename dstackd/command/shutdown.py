import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

GRACE_SECONDS = 3.0
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT)

logger = logging.getLogger(__name__)


class Shutdown:
    """Runs a process's parts in threads, and ends it promptly on SIGTERM or Ctrl-C, or when a part dies.

    Any moment is safe to end at, since the truth is in the database. The grace is only politeness: requests
    get their answers, and leases are handed back.
    """

    def __init__(self) -> None:
        self.requested = threading.Event()
        self.signal_number = 0
        self._has_failed = False
        self._status: int | None = None  # Once the main thread is on its way out.
        self._stoppable: list[tuple[threading.Thread, Callable[[], None]]] = []
        # Python runs handlers only in the main thread, which does not wake if another gets the signal, and
        # may be stuck in start-up. The number reaches this pipe either way.
        read_fd, write_fd = os.pipe()
        os.set_blocking(write_fd, False)
        signal.set_wakeup_fd(write_fd, warn_on_full_buffer=False)
        for number in _ENDING_SIGNALS:
            signal.signal(number, lambda *_: None)
        threading.Thread(target=self._await_signal, args=[read_fd], name="signals", daemon=True).start()

    def spawn(self, name: str, run: Callable[[], None], *, stop: Callable[[], None] | None = None) -> None:
        thread = threading.Thread(target=self._watch, args=(name, run), name=name, daemon=True)
        thread.start()
        if stop is not None:
            self._stoppable.append((thread, stop))

    def wait(self) -> int:
        self.requested.wait()
        return 0

    def exit(self, status: int) -> NoReturn:
        self.requested.set()
        self._status = 1 if self._has_failed else status
        deadline = time.monotonic() + GRACE_SECONDS
        for _, stop in self._stoppable:
            stop()
        for thread, _ in self._stoppable:
            thread.join(max(0.0, deadline - time.monotonic()))
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(self._status)  # A normal exit would wait for every pool's threads.

    def _watch(self, name: str, run: Callable[[], None]) -> None:
        try:
            run()
        except BaseException:
            logger.exception("The %s thread crashed", name)
        if not self.requested.is_set():
            self._has_failed = True
            self.requested.set()

    def _await_signal(self, read_fd: int) -> None:
        while (number := os.read(read_fd, 1)[0]) not in _ENDING_SIGNALS:
            pass
        self.signal_number = number
        self.requested.set()
        time.sleep(GRACE_SECONDS + 1)
        os._exit(128 + self.signal_number if self._status is None else self._status)
