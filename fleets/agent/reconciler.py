"""Brings the host in line with the latest Sync."""

from __future__ import annotations

from .allocation import Allocation
from .docker.removal import launch_sweep
from .fence import Fence
from .folder import Outcome, WorkloadFolder
from .polling import NEVER, deadline_in, is_due
from .protocol import Assignment, Sync
from .reporter import Reporter
from .state import StateDir, is_uuid
from .supervisor import failed_to_prepare, launch_supervisor
from .trash import Trash

_RETRY_SECONDS = 0.05  # Between looks at killed processes that have no supervisor to tell of their end.


class Reconciler:
    def __init__(self, state: StateDir, fence: Fence, trash: Trash, reporter: Reporter) -> None:
        self.retry_at = NEVER
        self._state = state
        self._fence = fence
        self._trash = trash
        self._reporter = reporter
        self._sync: Sync | None = None
        self._allocations: dict[str, Allocation] = {}
        self._taken_up: set[str] = set()  # Started, adopted or refused on this connection.
        self._is_sweep_due = True  # For containers that ended while their engine was away.

    @property
    def is_empty(self) -> bool:
        """Whether no workload is left. Their folders may still be in the trash."""
        return not self._allocations

    def running_folders(self) -> list[WorkloadFolder]:
        return [each.folder for each in self._allocations.values() if each.started and each.line]

    def supervised(self) -> dict[int, Allocation]:
        """The allocations that have a supervisor, by the descriptor that its news comes on."""
        return {each.line.fileno(): each for each in self._allocations.values() if each.line}

    def refresh(self, allocation: Allocation) -> None:
        allocation.refresh()
        is_awaited = self.retry_at != NEVER and allocation.line is None
        if allocation.is_unsupervised or is_awaited:
            self.retry_at = 0.0

    def retry_if_due(self) -> None:
        if self._sync and is_due(self.retry_at):
            self.apply(self._sync)

    def apply(self, sync: Sync) -> None:
        """Do what can be done without waiting, and set `retry_at` if more is left. May raise `Outranked`."""
        self._sync = sync
        self._state.create()
        with self._fence.admit(sync["epoch"], sync["generation"]):
            is_clear = self._release_all_but(set(sync["allocations"]))
            for allocation_id, assignment in sync["allocations"].items():
                if allocation_id not in self._taken_up:
                    self._take_up(allocation_id, assignment, may_start=is_clear)
                if allocation := self._allocations.get(allocation_id):
                    allocation.ask(assignment["desired"])
            for allocation in self._allocations.values():
                if allocation.is_unsupervised:
                    allocation.write_off()
        if self._is_sweep_due:
            self._is_sweep_due = False
            launch_sweep(self._state.path)
        is_settled = is_clear and not any(each.is_unsupervised for each in self._allocations.values())
        self.retry_at = NEVER if is_settled else deadline_in(_RETRY_SECONDS)

    def _release_all_but(self, wanted: set[str]) -> bool:
        """Return whether all the others are gone."""
        self._taken_up &= wanted
        leftovers = (self._state.allocation_ids() | self._allocations.keys()) - wanted
        for allocation_id in leftovers:
            self._release(allocation_id)
        return leftovers.isdisjoint(self._allocations)

    def _release(self, allocation_id: str) -> None:
        self._reporter.forget(allocation_id)
        allocation = self._find(allocation_id)
        allocation.ask("kill")
        if allocation.is_unsupervised:
            allocation.write_off()
        if allocation.outcome:
            self._is_sweep_due |= allocation.outcome.ending != "exited" and allocation.may_have_container()
            self._trash.discard(allocation.folder.path)
            del self._allocations[allocation_id]

    def _take_up(self, allocation_id: str, assignment: Assignment, *, may_start: bool) -> None:
        if not is_uuid(allocation_id):
            self._refuse(allocation_id, Outcome("failed_to_start", message="The job's id is not a UUID."))
            return
        allocation = self._find(allocation_id)
        if allocation.is_unsupervised and not allocation.folder.is_claimed():  # It has never run here.
            del self._allocations[allocation_id]
            if assignment["desired"] not in ("hold", "run"):
                self._refuse(allocation_id, Outcome("stopped"))
                return
            if assignment["workload"] is not None:
                if not may_start:
                    return
                try:
                    is_held = assignment["desired"] == "hold"
                    launch_supervisor(assignment["workload"], allocation.folder, is_held=is_held)
                except OSError as error:
                    self._refuse(allocation_id, failed_to_prepare(error))
                    return
        self._taken_up.add(allocation_id)
        self._reporter.follow(allocation_id, self._find(allocation_id), assignment["output_offset"])

    def _refuse(self, allocation_id: str, outcome: Outcome) -> None:
        self._taken_up.add(allocation_id)
        self._reporter.send_ending(allocation_id, outcome)

    def _find(self, allocation_id: str) -> Allocation:
        if allocation_id not in self._allocations:
            self._allocations[allocation_id] = Allocation(self._state.folder(allocation_id))
        return self._allocations[allocation_id]
