"""Calls a policy in a thread of its own, so that one that hangs or crashes costs only its own call."""

import logging
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from types import FrameType
from typing import Any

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
    stuck = sum(isinstance(thread, _Call) and thread.is_late for thread in threading.enumerate())
    if stuck >= MAX_STUCK_THREADS:
        raise PolicyFailure(f"{stuck} earlier calls never ended, so the server needs a restart")
    call = _Call(policy, proposal)
    with _places.take():
        call.start()
        if not wait([call.outcome], seconds).done:
            call.is_late = True
            raise PolicyFailure(f"it did not answer within {seconds:g} s")
    return call.outcome.result()


class _TimeIsUp(BaseException):
    """Raised in a policy that nobody waits for any more."""


class _Call(threading.Thread):
    def __init__(self, policy: Policy, proposal: Proposal) -> None:
        super().__init__(name="policy", daemon=True)
        self.outcome: Future[object] = Future()
        self.is_late = False
        self._policy, self._proposal = policy, proposal
        self._package = _package_of(getattr(policy, "__module__", ""))

    def run(self) -> None:
        try:
            self.outcome.set_result(self._call())
        except (Refused, PolicyFailure) as error:
            self.outcome.set_exception(error)
        except BaseException as error:  # noqa: BLE001  # Even `sys.exit` must fail only this call.
            # Without the error's text, which may quote the spec and so its secrets.
            place = "".join(traceback.format_tb(error.__traceback__))
            logger.warning("A policy ended with %s at:\n%s", type(error).__name__, place)
            self.outcome.set_exception(PolicyFailure(f"it crashed with {type(error).__name__}"))
        finally:
            connections.close_all()

    def _call(self) -> object:
        sys.settrace(self._watch)
        try:
            return self._policy(self._proposal)
        finally:
            sys.settrace(None)

    def _watch(self, frame: FrameType, event: str, _: object) -> Any:
        """Ends an endless loop, which would slow every thread.

        Only at a line of the policy's own package: inside a library, that could leave a shared lock held.
        """
        if self.is_late and event == "line":
            raise _TimeIsUp
        is_own = _package_of(frame.f_globals.get("__name__")) == self._package != "dstackd"
        return self._watch if is_own else None


def _package_of(module: object) -> str:
    return str(module).partition(".")[0]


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
