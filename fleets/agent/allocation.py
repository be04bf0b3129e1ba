"""What one agent knows of an allocation."""

from __future__ import annotations

from contextlib import suppress

from .code.uploads import AwaitedUpload, awaited_uploads
from .control import GO, KILL, STOP, WAKE, dial
from .docker.removal import launch_removal
from .folder import Outcome, WorkloadFolder
from .procfs import boot_id
from .protocol import Desired
from .survivors import kill_survivors


class Allocation:
    """Follows a workload through its folder and its supervisor, whichever agent started it."""

    def __init__(self, folder: WorkloadFolder) -> None:
        self.folder = folder
        self.is_pulling = False
        self.uploads: list[AwaitedUpload] = []  # That its supervisor has asked for.
        self.started = False
        self.output_size = 0
        self.outcome: Outcome | None = None  # Set once no process is left and the output is whole.
        self.line = dial(folder.path)
        self._has_launched_removal = False
        self._read_folder()

    @property
    def is_unsupervised(self) -> bool:
        return self.line is None and self.outcome is None

    def ask(self, desired: Desired) -> None:
        if self.line and desired != "hold" and not (desired == "run" and self.started):
            self.line.send({"run": GO, "stop": STOP, "kill": KILL}[desired])

    def wake(self) -> None:
        if self.line:
            self.line.send(WAKE)

    def refresh(self) -> None:
        """Take in the supervisor's news."""
        if self.line:
            self.line.receive()
            if not self.line.is_open:
                self.line = None
            self._read_folder()

    def may_have_container(self) -> bool:
        claim = self.folder.read_claim()
        return claim.in_container if claim else self.folder.is_claimed()  # A power cut can empty a claim.

    def write_off(self) -> None:
        """Kill what a vanished supervisor left. Repeat until there is an outcome."""
        if self.may_have_container() and not self._has_launched_removal:
            self._has_launched_removal = True
            with suppress(OSError):  # With no process to spare, the container is left to a sweep.
                launch_removal(self.folder)
                self.line = dial(self.folder.path)
            return
        claim = self.folder.read_claim()
        if claim and claim.boot_id == boot_id():
            if kill_survivors(claim.mark):
                return
            message = "The job's supervisor process was killed."
        elif self.folder.is_claimed():
            message = "The host rebooted while the job was on it."
        else:
            message = "The host has no record of the job."
        self.outcome = Outcome("lost", started=self.started, message=message)

    def _read_folder(self) -> None:
        if self.line is None:
            self.outcome = self.folder.read_outcome()
        # The size comes first: output is never known of before the start is.
        self.output_size = self.folder.output_size()
        if self.outcome:
            self.started = self.outcome.started
        elif not self.started:
            self.started = self.folder.has_started()
        self.is_pulling = not self.started and self.outcome is None and self.folder.has_begun_pull()
        self.uploads = awaited_uploads(self.folder) if self.is_pulling and self.line else []
