"""Stopping a container so that every process in it is told, and has the time to finish.

Docker signals only a container's init. That exits with its child, as a rule a shell that dies at once, and
the kernel then kills the trainer in the middle of its checkpoint. So the init is suspended, a shell run
beside the job signals all the others, and the init is woken when they are gone, to report its child's status.

In an image without /bin/sh, the init passes the signal to its child's process group instead, and the
container ends with that child.
"""

from __future__ import annotations

from .engine import Engine, EngineRefused
from .execs import ScriptEnded, run_as_root

_SIGNAL_ALL = "kill -TERM -1 && kill -CONT -1"  # -1: all but the init and the caller.


class GracefulStop:
    def __init__(self, engine: Engine, path: str) -> None:
        self.is_complete = False  # Nothing more to do but wait for the container's end.
        self._engine = engine
        self._path = path
        self._has_signalled = False

    def advance(self) -> None:
        """Repeat until it is complete, also after an `EngineError`."""
        if not self._has_signalled:
            self._signal_init("SIGSTOP")
            self._has_signalled = self._signal_all()
        if not self._has_signalled:
            self._signal_init("SIGCONT")
            self._signal_init("SIGTERM")
            self.is_complete = True
        elif self._count_live_processes() <= 1:
            self._signal_init("SIGCONT")
            self.is_complete = True

    def _signal_init(self, name: str) -> None:
        self._engine.command("POST", f"{self._path}/kill", {"signal": name})

    def _signal_all(self) -> bool:
        try:
            run_as_root(self._engine, self._path, _SIGNAL_ALL)
        except (EngineRefused, ScriptEnded):
            return False
        return True

    def _count_live_processes(self) -> int:
        table = self._engine.call("GET", f"{self._path}/top", {"ps_args": "-eo pid,stat"})
        # A process whose first thread has ended shows as a zombie, with `l` while the others run.
        return sum(not state.startswith("Z") or "l" in state for _, state in table["Processes"] or ())
