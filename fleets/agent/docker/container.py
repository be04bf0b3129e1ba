"""The Docker runtime: a workload as a container that its supervisor follows through the engine."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Mapping

from ..folder import Outcome, WorkloadFolder
from ..polling import NEVER, deadline_in, is_due
from ..procfs import Process, read_process
from ..terminal import COLUMNS, ROWS
from ..visits.guests import CannotVisit, Guest, LoopbackStream, Stream
from ..visits.protocol import Size
from .console import Console
from .engine import Engine, EngineAway, EngineError, EngineRefused, Reply
from .guest import ContainerGuest
from .naming import container_path
from .ports import connect_inside
from .removal import try_to_remove
from .stopping import GracefulStop

_LOOK_SECONDS = 0.2  # While a stop is under way or the engine is away.
_ENGINE_PATIENCE_SECONDS = 60  # For an engine that is away, once no process of the container is to be seen.


class RunningContainer:
    """Starts a container that has been created."""

    def __init__(self, folder: WorkloadFolder, ports: Mapping[str, int], memory_bytes: int | None) -> None:
        self.is_alive = True
        self.exit_status: int | None = None
        self.refresh_at = 0.0
        self._allocation_id = folder.allocation_id
        self._path = container_path(folder.allocation_id)
        self._memory_bytes = memory_bytes
        self._engine = Engine()
        self._console = Console(self._engine, self._path)
        self._exit: Reply | None = None  # Answered when the container ends.
        self._init: Process | None = None
        self._stop: GracefulStop | None = None
        self._is_unwanted = False
        self._give_up_at = NEVER
        self._is_lost = False
        self._notes: set[str] = set()
        self._witness: Reply | None = self._connect()  # Before the start, so that no byte is missed.
        # Known from the start, so that its ports can be reached while the engine is away.
        self._has_host_network = self._inspect()["HostConfig"]["NetworkMode"] == "host"
        self._engine.command("POST", f"{self._path}/start")
        with suppress(EngineError):  # Before API 1.42, `ConsoleSize` is ignored. The job may be over already.
            self._engine.command("POST", f"{self._path}/resize", {"h": ROWS, "w": COLUMNS})
        self._published = self._host_ports(ports) if ports else {}
        if ports:
            folder.record_ports(self._published)

    def news_fds(self) -> list[int]:
        return [reply.fileno() for reply in (self._exit, self._witness) if reply]

    def refresh(self) -> None:
        if self._exit and self._exit.has_news:
            self._exit.close()
            self._exit = None
        try:
            self._look()
            self._give_up_at = NEVER
        except EngineError as error:
            self._bear(error)
        is_settled = self._exit and self._witness and (self._stop is None or self._stop.is_complete)
        self.refresh_at = NEVER if is_settled and self._give_up_at == NEVER else deadline_in(_LOOK_SECONDS)

    def output_fds(self) -> list[int]:
        return self._console.fds()

    def read_output(self) -> bytes:
        return self._console.read()

    def terminate(self) -> None:
        self._is_unwanted = True
        self._stop = GracefulStop(self._engine, self._path)
        self.refresh_at = 0.0

    def kill(self) -> None:
        self._is_unwanted = True
        self._stop = None
        with suppress(EngineError):  # It has just ended, or `refresh` meets the same trouble.
            self._engine.command("POST", f"{self._path}/kill", {"signal": "SIGKILL"})
        self.refresh_at = 0.0

    def finish(self) -> bytes:
        rest = self._console.read_rest()
        try_to_remove(self._allocation_id)
        return rest

    def explain(self, outcome: Outcome) -> Outcome:
        ending = "lost" if self._is_lost and outcome.ending == "exited" else outcome.ending
        message = " ".join([*sorted(self._notes), outcome.message]).strip()
        return outcome._replace(ending=ending, message=message)

    def enter(self, argv: list[str], terminal: Size | None) -> Guest:
        try:
            return ContainerGuest(self._engine, self._path, argv, terminal)
        except EngineError as error:
            raise CannotVisit(f"Cannot enter the job's container: {error}.") from None

    def connect(self, port: int) -> Stream:
        if self._has_host_network:
            return LoopbackStream(port)
        return connect_inside(self._engine, self._path, port, self._published.get(str(port)))

    def _connect(self) -> Reply:
        """Attach, and return a request that ends only with the container's removal or the engine's death.

        Nothing else tells of a restart, since systemd keeps the engine's socket open through it.
        """
        witness = self._engine.open("POST", f"{self._path}/wait", {"condition": "removed"})
        try:
            self._console.attach()
        except EngineError:
            witness.close()
            raise
        return witness

    def _has_restarted(self) -> bool:
        if self._witness and self._witness.has_news:
            self._witness.close()
            self._witness = None
        return self._witness is None

    def _inspect(self) -> Any:
        return self._engine.call("GET", f"{self._path}/json")

    def _host_ports(self, ports: Mapping[str, int]) -> dict[str, int]:
        bound = self._inspect()["NetworkSettings"]["Ports"] or {}  # Empty if the job is over already.
        return {str(port): int(bound[key][0]["HostPort"]) for key, port in ports.items() if bound.get(key)}

    def _look(self) -> None:
        try:
            state = self._inspect()["State"]
        finally:  # After the answer, which may be the next engine's. Without one too, or poll() would spin.
            has_restarted = self._has_restarted()
        if not state["Running"]:
            self._conclude(state, has_restarted=has_restarted)
            return
        self._init = self._init or read_process(state["Pid"])
        if has_restarted:
            if self._console.fds():  # What the last engine sent comes first.
                return
            self._witness = self._connect()
            self._notes.add("The host's Docker engine restarted, so some output may be missing.")
        self._exit = self._exit or self._engine.open("POST", f"{self._path}/wait")
        if self._stop and not self._stop.is_complete:
            with suppress(EngineRefused):  # It has just ended.
                self._stop.advance()

    def _conclude(self, state: Any, *, has_restarted: bool) -> None:
        # Without live restore an engine ends its containers, so even a status of 0 is not the job's own.
        if has_restarted and not self._engine.call("GET", "/info").get("LiveRestoreEnabled"):
            self._lose("The host's Docker engine restarted, which ended the job's container.")
            return
        self.is_alive = False
        self.exit_status = state["ExitCode"]
        if state.get("OOMKilled"):
            limit = f"its {self._memory_bytes >> 20} MiB" if self._memory_bytes else "the host's"
            self._notes.add(f"The job ran out of memory: a process was killed for using up {limit}.")

    def _bear(self, error: EngineError) -> None:
        if isinstance(error, EngineRefused) and error.status == 404:
            self._lose("The job's container was removed from the host's Docker engine.")
            return
        self._give_up_at = min(self._give_up_at, deadline_in(_ENGINE_PATIENCE_SECONDS))
        is_hopeless = is_due(self._give_up_at) or (self._is_unwanted and isinstance(error, EngineAway))
        if is_hopeless and not self._is_seen_running():  # Its GPUs must not go to another job before.
            self._lose(f"The job's container is gone, and its engine does not say how it ended: {error}.")

    def _is_seen_running(self) -> bool:
        if self._init is None:
            return False
        now = read_process(self._init.pid)
        return now is not None and now.start_ticks == self._init.start_ticks and not now.is_dead

    def _lose(self, cause: str) -> None:
        self.is_alive = False
        self._is_lost = True
        self._notes.add(cause)
