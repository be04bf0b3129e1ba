"""The agent: one process for one connection, until the link goes away or a later one takes over."""

from __future__ import annotations

import signal
import sys
from contextlib import suppress
from pathlib import Path
from select import POLLIN

from .code.downloads import Downloads
from .connection import Connection, Disconnected
from .fence import Fence, Outranked
from .monitor import Monitor
from .polling import NEVER, wait
from .protocol import ProtocolError, ToAgent
from .reconciler import Reconciler
from .reporter import Reporter
from .retirement import Retirement
from .state import StateDir
from .trash import Trash


class Agent:
    def __init__(self, state: StateDir) -> None:
        state.create()
        self._state = state
        self._connection = Connection()
        self._fence = Fence(state.fence)
        self._trash = Trash(state.trash)
        self._reporter = Reporter(self._connection)
        self._downloads = Downloads(self._connection)
        self._reconciler = Reconciler(state, self._fence, self._trash, self._reporter)
        self._monitor = Monitor(state.path, self._connection, self._reconciler)
        self._retirement: Retirement | None = None

    def serve(self) -> None:
        self._connection.send({"type": "hello", "epoch": self._fence.epoch(), "host": self._monitor.facts})
        try:
            while not (self._retirement and self._retirement.advance()):
                self._take_turn()
        except Outranked:
            self._connection.send_last({"type": "superseded"})
        else:
            self._connection.send_last({"type": "retired"})

    def _take_turn(self) -> None:
        supervised = self._reconciler.supervised()
        readers = dict.fromkeys([*supervised, *self._monitor.fds()], POLLIN)
        ready = wait({**self._connection.interests(), **readers}, self._next_deadline())
        for fd in ready.keys() & supervised.keys():
            self._reconciler.refresh(supervised[fd])
        for message, payload in self._connection.receive(ready):
            self._handle(message, payload)
        self._reconciler.retry_if_due()
        self._reporter.report()
        self._downloads.ask(self._reconciler.supervised().values())
        self._monitor.take_turn(ready)
        self._connection.flush()
        self._trash.empty_if_due()

    def _next_deadline(self) -> float:
        if self._reporter.can_send_output:
            return 0.0
        look_at = self._retirement.look_at if self._retirement else NEVER
        return min(self._reconciler.retry_at, self._trash.empty_at, self._monitor.due_at, look_at)

    def _handle(self, message: ToAgent, payload: bytes) -> None:
        if message["type"] == "sync" and not self._retirement:
            self._reconciler.apply(message)
            self._monitor.set_pace(message["sample_seconds"])
        elif message["type"] == "retire":
            self._retirement = Retirement(message, self._state, self._fence, self._trash, self._reconciler)
            self._monitor.set_pace(NEVER)
        elif message["type"] == "ack":
            self._reporter.acknowledge(message["size"])
        elif message["type"] == "piece":
            self._downloads.take(payload)
        elif message["type"] == "ping":
            self._connection.send({"type": "pong"})


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(f"usage: python -I -S {sys.argv[0]} STATE_DIR")
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Dying at any moment is safe, and needs no traceback.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If inherited as ignored, children cannot be waited for.
    try:
        with suppress(Disconnected):
            Agent(StateDir(Path(sys.argv[1]).resolve())).serve()
    except (OSError, ProtocolError) as error:
        sys.exit(f"The dstackd agent cannot go on: {error}")
