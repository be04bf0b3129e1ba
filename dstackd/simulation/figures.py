"""What a replay comes to: utilization, waits, shares and cost."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from math import ceil

from dstackd.simulation.replay import Stint
from dstackd.simulation.workload import Submission, Workload
from runs.decisions.standing import Limits, Owner

TIMELINE_STEPS = 56

_HOUR = timedelta(hours=1)


@dataclass(frozen=True)
class Waits:
    """Of the jobs of one size, in hours from submission to first start."""

    gpus: int
    jobs: int
    median: float
    p95: float
    longest: float
    starved: int  # Submitted in the first half, and still waiting when submissions end.


@dataclass(frozen=True)
class Share:
    """A project's part of what was allocated."""

    project: str
    got: float
    due: float  # By its weight, whether or not it wants that much.

    @property
    def gap(self) -> float:
        return self.got / self.due - 1


@dataclass(frozen=True)
class Figures:
    utilization: float
    timeline: Sequence[float]  # Utilization in equal steps.
    waits: Sequence[Waits]
    shares: Sequence[Share]
    never_started: int  # They fit no host, or no quota, and count nowhere else.
    preemptions: int
    cost: float  # Of all hosts, in dollars.
    idle_cost: float
    unit_hours: float  # That were allocated.

    @property
    def starved(self) -> int:
        return sum(size.starved for size in self.waits)

    @property
    def widest_gap(self) -> float:
        return max((abs(share.gap) for share in self.shares), default=0)

    @property
    def unit_cost(self) -> float:
        """Of an allocated hour, with its part of the idle ones."""
        return self.cost / self.unit_hours if self.unit_hours else 0


def measure(workload: Workload, stints: Sequence[Stint]) -> Figures:
    start, end = workload.measured_from, workload.measured_until
    hours, step = (end - start) / _HOUR, (end - start) / TIMELINE_STEPS
    used = dict.fromkeys((owner for owner in workload.names if owner.user_id is None), 0.0)
    timeline, used_cost = [0.0] * TIMELINE_STEPS, 0.0
    first_starts: dict[Submission, datetime] = {}
    for stint in stints:
        first_starts.setdefault(stint.submission, stint.started_at)
        units, held = workload.units_of(stint.seats), _hours_within(stint, start, end)
        used[stint.submission.waiting.owner.project] += units * held
        used_cost += sum(seat.price for seat in stint.seats) * held
        first, last = (stint.started_at - start) // step, (stint.ended_at - start) // step
        for it in range(max(first, 0), min(last + 1, TIMELINE_STEPS)):
            part = _hours_within(stint, start + step * it, start + step * (it + 1)) / (step / _HOUR)
            timeline[it] += part * units / workload.units
    cost = sum(host.offer.price for host in workload.hosts.values()) * hours
    return Figures(
        utilization=sum(used.values()) / (workload.units * hours),
        timeline=timeline,
        waits=list(_waits(workload, first_starts)),
        shares=_shares(workload, used),
        never_started=len(workload.submissions) - len(first_starts),
        preemptions=sum(stint.was_preempted for stint in stints),
        cost=cost,
        idle_cost=max(cost - used_cost, 0),
        unit_hours=sum(used.values()),
    )


def _hours_within(stint: Stint, start: datetime, end: datetime) -> float:
    return max((min(stint.ended_at, end) - max(stint.started_at, start)) / _HOUR, 0)


def _waits(workload: Workload, first_starts: Mapping[Submission, datetime]) -> Iterator[Waits]:
    first, end = workload.submissions[0].submitted_at, workload.submissions[-1].submitted_at
    by_size: defaultdict[int, list[Submission]] = defaultdict(list)
    for submission in first_starts:
        by_size[submission.gpus].append(submission)
    for gpus, jobs in sorted(by_size.items()):
        hours = sorted((first_starts[it] - it.submitted_at) / _HOUR for it in jobs)
        median, p95 = (hours[ceil(len(hours) * part) - 1] for part in (0.5, 0.95))
        starved = sum(it.submitted_at < first + (end - first) / 2 and first_starts[it] > end for it in jobs)
        yield Waits(gpus, len(jobs), median, p95, hours[-1], starved)


def _shares(workload: Workload, used: Mapping[Owner, float]) -> list[Share]:
    if not (total := sum(used.values())):
        return []
    weights = {owner: workload.limits.get(owner, Limits()).weight for owner in used}
    return [Share(workload.names[it], used[it] / total, weights[it] / sum(weights.values())) for it in used]
