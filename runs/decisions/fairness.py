"""Whose turn it is: by rank, then whoever has used least of their share, then the oldest."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from uuid import UUID

from runs.decisions.seats import Waiting
from runs.decisions.standing import Owner, Standing, Tenant

HOURS_AHEAD = 1  # A GPU that is held counts as that much use, so that one burst does not take them all.

_Lines = dict[Owner, deque[tuple[int, Waiting]]]  # Each replica with its position in the queue.


class Shares:
    def __init__(self, standing: Standing, project_ids: Collection[UUID]) -> None:
        self._standing = standing
        self._used: defaultdict[Owner, float] = defaultdict(float)
        self._charges = 0
        # With one line there is no turn to decide.
        if len(project_ids) > 1 or any(it.shares_fairly for it in standing.limits.values()):
            for owner, hours in standing.gpu_hours.items():
                self._add(owner, hours)
            for tenant in standing.tenants:
                self.charge(tenant)

    def charge(self, tenant: Tenant) -> None:
        self._add(tenant.owner, tenant.gpu_count * HOURS_AHEAD)
        self._charges += 1

    def in_turn(self, queue: Sequence[Waiting]) -> Iterator[Waiting]:
        """`queue` is oldest first within a rank. What is charged meanwhile changes who comes next."""
        by_rank = attrgetter("rank")
        for _, group in groupby(sorted(queue, key=by_rank, reverse=True), by_rank):
            equals = list(group)
            # Else the room that is being held for one would be lost whenever the shares tip.
            yield from (waiting for waiting in equals if waiting.is_reserving)
            yield from self._by_shares([waiting for waiting in equals if not waiting.is_reserving])

    def _by_shares(self, equals: Sequence[Waiting]) -> Iterator[Waiting]:
        projects: defaultdict[UUID, _Lines] = defaultdict(lambda: defaultdict(deque))
        lines: _Lines = {}  # By user, though several may share one.
        for position, waiting in enumerate(equals):
            if (line := lines.get(waiting.owner)) is None:
                line = lines[waiting.owner] = projects[waiting.owner.project_id][self._line_of(waiting.owner)]
            line.append((position, waiting))
        while projects:
            users = min(projects.values(), key=self._project_key)
            owner = min(users, key=lambda owner: (self._used_share(owner), users[owner][0][0]))
            line, charges = users[owner], self._charges
            while line and charges == self._charges:
                yield line.popleft()[1]
            if not line:
                del users[owner]
            if not users:
                del projects[owner.project_id]

    def _line_of(self, owner: Owner) -> Owner:
        return owner if self._standing.limits_of(owner.project).shares_fairly else owner.project

    def _project_key(self, users: _Lines) -> tuple[float, int]:
        return self._used_share(next(iter(users)).project), min(line[0][0] for line in users.values())

    def _used_share(self, owner: Owner) -> float:
        return self._used[owner] / self._standing.limits_of(owner).weight

    def _add(self, owner: Owner, hours: float) -> None:
        self._used[owner] += hours
        if owner.user_id is not None:
            self._used[owner.project] += hours
