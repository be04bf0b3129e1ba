"""Calls a policy in a thread of its own, so that one that hangs or crashes costs only its own call."""

import ctypes
import logging
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress

from django.conf import settings
from django.db import connections

from dstackd.core.errors import Refused
from dstackd.core.policies.interface import Policy, PolicyFailure, Proposal

PATIENCE_SECONDS = 1  # A call waits for a place only while places change hands at least this often.
MAX_STUCK_THREADS = 100

logger = logging.getLogger(__name__)


def call_policy(policy: Policy, proposal: Proposal) -> object:
    """Return what it returns. Raises its `Refused`, or else `PolicyFailure`."""
    seconds = settings.PLUGIN_TIME_LIMIT.total_seconds()
    with _places.take():
        if sum(isinstance(thread, _Call) and thread.is_late for thread in threading.enumerate()) >= (
            MAX_STUCK_THREADS
        ):
            raise PolicyFailure(
                f"{MAX_STUCK_THREADS} earlier calls never ended, so the server needs a restart"
            )
        call = _Call(policy, proposal)
        call.start()
        if not wait([call.outcome], seconds).done:
            call.interrupt()
            raise PolicyFailure(f"it did not answer within {seconds:g} s")
    return call.outcome.result()


class _Interrupted(BaseException):
    """Raised in a policy whose time is up."""


class _Call(threading.Thread):
    def __init__(self, policy: Policy, proposal: Proposal) -> None:
        super().__init__(name="policy", daemon=True)
        self.outcome: Future[object] = Future()
        self.is_late = False
        self._policy, self._proposal = policy, proposal
        self._ending = threading.Lock()  # Once it has ended, its id may be another thread's.

    def run(self) -> None:
        with suppress(_Interrupted):
            try:
                result = self._policy(self._proposal)
            except (Refused, PolicyFailure) as error:
                result = error
            except BaseException as error:  # noqa: BLE001  # Even `sys.exit` must fail only this call.
                # Without the error's text, which may quote the spec and so its secrets.
                place = "".join(traceback.format_tb(error.__traceback__))
                logger.warning("A policy ended with %s at:\n%s", type(error).__name__, place)
                result = PolicyFailure(f"it crashed with {type(error).__name__}")
            connections.close_all()
            with self._ending:
                if isinstance(result, Exception):
                    self.outcome.set_exception(result)
                else:
                    self.outcome.set_result(result)

    def interrupt(self) -> None:
        """This ends an endless loop, which would slow every thread. A blocked one ends when it wakes."""
        with self._ending:
            if not self.outcome.done():
                self.is_late = True
                thread_id = ctypes.c_ulong(self.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(_Interrupted))


class _Places:
    """At most half of the web's threads wait for policies. The rest serve on."""

    def __init__(self) -> None:
        self._freed = threading.Condition()
        self._taken = 0
        self._last_taken_at = 0.0

    @contextmanager
    def take(self) -> Iterator[None]:
        with self._freed:
            while self._taken >= max(1, settings.WEB_THREADS // 2):
                if (seconds := self._last_taken_at + PATIENCE_SECONDS - time.monotonic()) <= 0:
                    raise PolicyFailure("too many calls are waiting for policies already")
                self._freed.wait(seconds)
            self._taken += 1
            self._last_taken_at = time.monotonic()
        try:
            yield
        finally:
            with self._freed:
                self._taken -= 1
                self._freed.notify()


_places = _Places()
