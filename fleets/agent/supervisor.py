"""The process that sees one workload through, whether or not an agent is there."""

from __future__ import annotations

import os
import time
from select import POLLIN

from .control import KILL, STOP, Switchboard
from .detach import run_detached
from .docker.start import start_container
from .folder import Claim, Outcome, WorkloadFolder
from .polling import NEVER, deadline_in, is_due, wait
from .process import ProcessTree
from .procfs import boot_id
from .protocol import MAX_CHUNK_BYTES, Ending, Workload
from .recorder import Recorder
from .runtime import Job, StartFailed
from .survivors import mark_future_children
from .visits.door import Door
from .volumes.mounts import unmount_volumes

_ANNOUNCE_SECONDS = 0.05  # Each announcement of output becomes a frame, and so a row on the server.
_RETRY_SECONDS = 0.1
# How long the last output may wait for room. The job's own files may be what fills the disk, and
# they stay until it has ended.
_FULL_DISK_PATIENCE_SECONDS = 60


def launch_supervisor(workload: Workload, folder: WorkloadFolder, *, is_held: bool) -> None:
    """Fork a supervisor, which can be dialled as soon as this returns."""
    folder.create()
    switchboard = Switchboard(folder.path, is_held=is_held)
    try:
        run_detached(lambda: _supervise(workload, folder, switchboard), keep_fds=switchboard.fds())
    finally:
        switchboard.close()


def _supervise(workload: Workload, folder: WorkloadFolder, switchboard: Switchboard) -> None:
    try:
        # Claimed only now that the agent's death cannot stop us, so that it never loses a job.
        in_container = workload["container"] is not None
        mark = mark_future_children()
        door = Door(folder, workload["peers"])
        folder.write_claim(Claim(boot_id(), mark, os.getpid(), workload["gpus"], in_container, door.address))
        supervisor = Supervisor(workload, folder, switchboard, door)
    except StartFailed as error:
        outcome = error.outcome
    except OSError as error:
        outcome = failed_to_prepare(error)
    else:
        outcome = supervisor.run()
    if problem := unmount_volumes(folder):  # Before the outcome, upon which the server detaches them.
        ending = "volume_error" if outcome.ending == "exited" else outcome.ending
        outcome = outcome._replace(ending=ending, message=f"{outcome.message} {problem}".strip())
    _leave_outcome(folder, outcome)
    switchboard.close()


def _start(workload: Workload, folder: WorkloadFolder, switchboard: Switchboard) -> Job:
    if workload["container"] is None:
        return ProcessTree(workload, folder, switchboard)
    return start_container(workload, workload["container"], folder, switchboard)


def failed_to_prepare(error: OSError) -> Outcome:
    return Outcome("failed_to_start", message=f"Cannot prepare the job on its host: {error.strerror}.")


def _leave_outcome(folder: WorkloadFolder, outcome: Outcome) -> None:
    # A file system that copies on write can be too full even for the room that was set aside.
    give_up_at = deadline_in(_FULL_DISK_PATIENCE_SECONDS)
    while folder.path.exists() and not is_due(give_up_at):
        try:
            folder.write_outcome(outcome)
            return
        except OSError:
            time.sleep(_RETRY_SECONDS)


class Supervisor:
    """Decides when a workload ends and why. How it is run and signalled is up to the runtime."""

    def __init__(
        self, workload: Workload, folder: WorkloadFolder, switchboard: Switchboard, door: Door
    ) -> None:
        self._door = door
        self._stop_seconds = workload["stop_seconds"]
        self._switchboard = switchboard
        self._recorder = Recorder(folder.output, workload["log_bytes_per_hour"])
        self._job = _start(workload, folder, switchboard)
        folder.record_start()
        self._ending: Ending | None = None  # The first cause stands.
        self._time_out_at = deadline_in(workload["max_seconds"])
        self._kill_at = NEVER
        self._announced_size = 0
        self._announce_at = 0.0

    def run(self) -> Outcome:
        self._switchboard.announce()
        while self._job.is_alive:
            self._take_turn()
        self._door.close()
        self._recorder.record(self._job.finish())
        self._wait_for_disk()
        return self._job.explain(self._outcome())

    def _take_turn(self) -> None:
        news = self._job.news_fds()
        # With a backlog the terminal is left to fill, which holds the job back.
        output = [] if self._recorder.backlog else self._job.output_fds()
        callers = [*self._switchboard.fds(), *self._door.fds()]
        ready = wait(dict.fromkeys([*news, *output, *callers], POLLIN), self._next_deadline())
        self._recorder.record(self._job.read_output() if ready.keys() & output else b"")
        if ready.keys() & news or is_due(self._job.refresh_at):
            self._job.refresh()
        if self._ending is None and (self._job.exit_status is not None or not self._job.is_alive):
            self._kill("exited")
        self._announce_output()
        self._obey(self._switchboard.receive(ready))
        self._enforce_limits()
        self._door.admit(ready, self._job)

    def _next_deadline(self) -> float:
        return min(
            self._job.refresh_at,
            self._time_out_at if self._ending is None else self._kill_at,
            self._announce_at if self._recorder.size > self._announced_size else NEVER,
            deadline_in(_RETRY_SECONDS) if self._recorder.backlog else NEVER,
        )

    def _announce_output(self) -> None:
        fresh = self._recorder.size - self._announced_size
        if fresh >= MAX_CHUNK_BYTES or (fresh and is_due(self._announce_at)):
            self._switchboard.announce()
            self._announced_size = self._recorder.size
            self._announce_at = deadline_in(_ANNOUNCE_SECONDS)

    def _obey(self, commands: bytes) -> None:
        if KILL in commands:
            self._kill("stopped")
        elif STOP in commands:
            self._stop("stopped")

    def _enforce_limits(self) -> None:
        if self._recorder.quota.is_exceeded:
            self._kill("over_log_quota")
        if is_due(self._time_out_at):
            self._stop("timed_out")
        if self._job.is_alive and is_due(self._kill_at):
            self._job.kill()
            self._kill_at = deadline_in(_RETRY_SECONDS)

    def _stop(self, ending: Ending) -> None:
        if self._ending is None:
            self._ending = ending
            self._door.close()
            self._job.terminate()
            self._kill_at = deadline_in(self._stop_seconds)

    def _kill(self, ending: Ending) -> None:
        self._ending = self._ending or ending
        self._kill_at = 0.0
        self._door.close()

    def _wait_for_disk(self) -> None:
        """Keep trying to save the last output of a job that nobody is waiting to be rid of."""
        give_up_at = deadline_in(_FULL_DISK_PATIENCE_SECONDS)
        while self._recorder.backlog and self._ending != "stopped" and not is_due(give_up_at):
            ready = wait(dict.fromkeys(self._switchboard.fds(), POLLIN), deadline_in(_RETRY_SECONDS))
            if self._switchboard.receive(ready):
                return
            self._recorder.flush()
            self._announce_output()

    def _outcome(self) -> Outcome:
        ending, notes = self._ending or "exited", []
        quota, backlog = self._recorder.quota, self._recorder.backlog
        if quota.is_exceeded:
            notes.append(f"The job printed more than its quota of {quota.bytes_per_hour} bytes an hour.")
            if ending == "exited":  # It got there first, but its output is cut all the same.
                ending = "over_log_quota"
        if backlog:
            notes.append(f"The last {len(backlog)} bytes of output were not saved: {self._recorder.refusal}.")
        return Outcome(ending, started=True, exit_status=self._job.exit_status, message=" ".join(notes))
