"""Plays a workload through the scheduling pass, from one submission or ending to the next."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from heapq import heappop, heappush
from itertools import count
from uuid import UUID

from dstackd.simulation.cluster import Cluster
from dstackd.simulation.lanes import Lanes
from dstackd.simulation.policies import Policy
from dstackd.simulation.workload import Submission, Workload
from runs.decisions.candidates import Supply
from runs.decisions.retry import pause_before
from runs.decisions.rounds import by_project, decide_round
from runs.decisions.seats import Decision, NoRoom, Outlook, Placed, Seat, Waiting
from runs.decisions.standing import Rank, Standing

Pass = Callable[[Sequence[Waiting], Mapping[UUID, Supply], Standing], Mapping[UUID, Decision]]


@dataclass(frozen=True)
class Stint:
    """A time for which a job held its seats. One that is preempted has several."""

    submission: Submission
    seats: Sequence[Seat]
    started_at: datetime
    ended_at: datetime
    was_preempted: bool = False


def replay(workload: Workload, policy: Policy, decide: Pass = decide_round) -> list[Stint]:
    """Until all that can start has ended. The stints are in the order of their starts."""
    return (_WithQueue if policy.has_queue else _WithLadder)(workload, policy, decide).play()


class _Replay(ABC):
    def __init__(self, workload: Workload, policy: Policy, decide: Pass) -> None:
        self._decide = decide
        self._submissions = {it.waiting.job_id: it for it in workload.submissions}
        self._work_left = {job_id: it.duration for job_id, it in self._submissions.items()}
        start = min((it.submitted_at for it in workload.submissions), default=workload.measured_from)
        self._cluster = Cluster(workload, policy.limits_for(workload), start)
        self._events: list[tuple[datetime, int, Callable[[], None]]] = []
        self._event_numbers = count()
        self._stints: list[Stint] = []
        self._running: dict[UUID, int] = {}  # The position of each job's stint.

    def play(self) -> list[Stint]:
        for submission in self._submissions.values():
            self._at(submission.submitted_at, partial(self._submit, submission.waiting))
        while self._events:
            moment, _, happen = heappop(self._events)
            self._cluster.advance_to(moment)
            happen()
            if not self._events or self._events[0][0] > moment:
                self._settle()
        return self._stints

    @abstractmethod
    def _submit(self, waiting: Waiting) -> None: ...

    @abstractmethod
    def _settle(self) -> None:
        """Called when all that happens at one moment has happened."""

    def _at(self, moment: datetime, happen: Callable[[], None]) -> None:
        heappush(self._events, (moment, next(self._event_numbers), happen))

    def _run_pass(self, queue: Sequence[Waiting]) -> Mapping[UUID, Decision]:
        supplies = {project_id: self._cluster.supply_of(project_id) for project_id in by_project(queue)}
        return self._decide(queue, supplies, self._cluster.standing())

    def _start(self, waiting: Waiting, seats: Sequence[Seat]) -> None:
        now, job_id = self._cluster.now, waiting.job_id
        self._cluster.seat(waiting, seats)
        self._running[job_id] = len(self._stints)
        self._stints.append(
            stint := Stint(self._submissions[job_id], seats, now, now + self._work_left[job_id])
        )
        self._at(stint.ended_at, partial(self._end, stint))

    def _preempt(self, job_id: UUID) -> None:
        """It spends all of its `stop_duration` on a checkpoint, and so keeps the work done until now."""
        now, stint = self._cluster.now, self._stints[self._running[job_id]]
        self._cluster.give_notice(job_id)
        self._work_left[job_id] = stint.ended_at - now
        stint = replace(stint, ended_at=now + stint.submission.stop_duration, was_preempted=True)
        self._stints[self._running[job_id]] = stint
        self._at(stint.ended_at, partial(self._end, stint))

    def _end(self, stint: Stint) -> None:
        waiting = stint.submission.waiting
        if waiting.job_id not in self._running or self._stints[self._running[waiting.job_id]] is not stint:
            return  # It was preempted before this end.
        del self._running[waiting.job_id]
        self._cluster.release(waiting.job_id)
        if stint.was_preempted:
            self._submit(waiting)


class _WithQueue(_Replay):
    """As the server: whatever happens, a pass follows."""

    def __init__(self, workload: Workload, policy: Policy, decide: Pass) -> None:
        super().__init__(workload, policy, decide)
        self._lanes = Lanes(list(self._submissions))

    def _submit(self, waiting: Waiting) -> None:
        self._lanes.add(waiting)

    def _settle(self) -> None:
        head = {waiting.job_id: waiting for waiting in self._lanes.head(self._cluster.free_blocks)}
        victims: list[UUID] = []
        for job_id, decision in self._run_pass(list(head.values())).items() if head else ():
            if isinstance(decision, NoRoom) and decision.outlook is not Outlook.NOTHING_FITS:
                self._lanes.set_reserving(head[job_id], is_reserving=decision.reserves)
                victims += decision.victims
                continue
            self._lanes.remove(head[job_id])
            if isinstance(decision, Placed):
                self._start(head[job_id], decision.seats)
        for job_id in victims:
            self._preempt(job_id)
        if victims:  # The server, too, goes round again.
            self._at(self._cluster.now, lambda: None)


class _WithLadder(_Replay):
    """As dstack: a job that finds no room pauses, and room that comes free goes to whoever tries next."""

    def __init__(self, workload: Workload, policy: Policy, decide: Pass) -> None:
        super().__init__(workload, policy, decide)
        self._due: list[tuple[Waiting, int]] = []  # Each with the number of its try.
        self._refused: set[Hashable] = set()  # Since the last ending. It saves nearly all passes.

    def _submit(self, waiting: Waiting) -> None:
        self._due.append((replace(waiting, rank=Rank(waiting.rank.priority)), 1))  # Nothing is preempted.

    def _end(self, stint: Stint) -> None:
        super()._end(stint)
        self._refused.clear()

    def _settle(self) -> None:
        while self._due:
            waiting, tries = self._due.pop(0)
            # What finds no room on an empty cluster never will.
            if not self._try(waiting) and not self._cluster.is_empty:
                again = partial(self._due.append, (waiting, tries + 1))
                self._at(self._cluster.now + pause_before(tries), again)

    def _try(self, waiting: Waiting) -> bool:
        if (alike := (waiting.shape, waiting.owner)) in self._refused:
            return False
        if isinstance(decision := self._run_pass([waiting])[waiting.job_id], Placed):
            self._start(waiting, decision.seats)
            return True
        self._refused.add(alike)
        return False
