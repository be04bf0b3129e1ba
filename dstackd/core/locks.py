"""Locksets keep workers from doing the same work at once. They save effort; versions keep rows correct."""

import logging
import secrets
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta

from dstackd.core.coordination import Unavailable, coordinator
from dstackd.core.tallies import LOCK_CONFLICTS

LOCK_TTL = timedelta(seconds=6)

logger = logging.getLogger(__name__)


def exclusively(
    subjects: Sequence[tuple[str, object]], work: Callable[[], object], *, ttl: timedelta = LOCK_TTL
) -> None:
    """Do `work` holding every (kind, id), or leave it to the holder of one, who then goes round again."""
    keys = sorted({f"{kind}:{subject_id}" for kind, subject_id in subjects})
    owner = secrets.token_hex(8)
    wanted = True
    try:
        while wanted and coordinator().acquire(keys, owner, ttl):
            _renewer.keep(keys, owner, ttl)
            try:
                work()
            finally:
                _renewer.forget(owner)
                wanted = _release(keys, owner)
        if wanted:
            LOCK_CONFLICTS.add(str(subjects[0][0]))
    except Unavailable as error:
        logger.warning("Locks are unavailable, so the work waits for a sweep: %s", error)


def _release(keys: list[str], owner: str) -> bool:
    """Never raises, because that would hide the work's own error."""
    try:
        return coordinator().release(keys, owner)
    except Unavailable as error:
        logger.warning("A lock is left to expire: %s", error)
        return False


class _Renewer:
    """One thread renews every lock of this process: most are held far too briefly to deserve their own."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._held: dict[str, tuple[list[str], timedelta]] = {}
        self._thread: threading.Thread | None = None
        self._pause = threading.TIMEOUT_MAX

    def keep(self, keys: list[str], owner: str, ttl: timedelta) -> None:
        with self._changed:
            self._held[owner] = (keys, ttl)
            if self._thread is None:
                self._thread = threading.Thread(target=self._renew_for_ever, name="locks", daemon=True)
                self._thread.start()
            if (pause := ttl.total_seconds() / 3) < self._pause:
                self._pause = pause
                self._changed.notify()

    def forget(self, owner: str) -> None:
        with self._changed:
            del self._held[owner]

    def _renew_for_ever(self) -> None:
        while True:
            with self._changed:
                self._changed.wait(self._pause)
                held = dict(self._held)
            for owner, (keys, ttl) in held.items():
                with suppress(Unavailable):
                    coordinator().renew(keys, owner, ttl)


_renewer = _Renewer()
