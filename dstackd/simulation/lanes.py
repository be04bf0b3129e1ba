"""The simulated queue. Like `runs.queue`, it shows a pass only the head of each lane."""

from bisect import insort
from collections.abc import Hashable, Sequence
from dataclasses import replace
from uuid import UUID

from runs.decisions.seats import Waiting


class Lanes:
    def __init__(self, oldest_first: Sequence[UUID]) -> None:
        """Ages are fixed beforehand, so a preempted run comes back to its old place."""
        self._ages = {job_id: age for age, job_id in enumerate(oldest_first)}
        self._lanes: dict[Hashable, list[Waiting]] = {}

    def add(self, waiting: Waiting) -> None:
        lane = self._lanes.setdefault(waiting.lane, [])
        insort(lane, waiting, key=lambda it: (not it.is_reserving, self._ages[it.job_id]))

    def remove(self, waiting: Waiting) -> None:
        self._lanes[waiting.lane].remove(waiting)
        if not self._lanes[waiting.lane]:
            del self._lanes[waiting.lane]

    def set_reserving(self, waiting: Waiting, *, is_reserving: bool) -> None:
        if waiting.is_reserving != is_reserving:
            self.remove(waiting)
            self.add(replace(waiting, is_reserving=is_reserving))

    def head(self, room: int) -> list[Waiting]:
        """Oldest first. Of each lane, those who reserve and one more than can be placed."""
        head = []
        for lane in self._lanes.values():
            reserving = next((place for place, it in enumerate(lane) if not it.is_reserving), len(lane))
            head += lane[: reserving + room + 1]
        return sorted(head, key=lambda it: self._ages[it.job_id])
