"""What must hold throughout any replay, judged by what happened and not by the pass's own books."""

from bisect import bisect
from collections import Counter
from dataclasses import replace
from datetime import timedelta
from functools import cache
from random import Random

import pytest

from dstackd.simulation.policies import POLICIES, with_allowances
from dstackd.simulation.replay import replay
from runs.decisions.rounds import decide_round
from runs.decisions.seats import NoRoom
from tests.simulation.workloads import SMALL, generated

QUOTAS = {"p1": 16, "p2": 8, "p2/u1": 5}
CASES = {
    "plain": {"policy": "backfill"},
    "strict": {"policy": "strict"},
    "ladder": {"policy": "ladder"},
    "preemption": {"policy": "backfill", "preemptible": 0.6, "priorities": 3},
    "quotas": {"policy": "greedy", "preemptible": 0.3, "quotas": QUOTAS},
    "borrowing": {
        "policy": "backfill",
        "preemptible": 0.6,
        "priorities": 3,
        "quotas": QUOTAS,
        "borrow": True,
    },
}

SEEDS = (0, 1)

every_case = pytest.mark.parametrize("case", CASES)
every_seed = pytest.mark.parametrize("seed", SEEDS)
pytestmark = pytest.mark.xdist_group("simulation")  # They share their replays.


class Played:
    def __init__(self, seed, policy, preemptible=0, priorities=1, quotas=None, borrow=False):
        workload, random = generated(seed=seed, preemptible=preemptible), Random(seed)
        ranked = []
        for it in workload.submissions:
            rank = it.waiting.rank._replace(priority=random.randrange(priorities))
            ranked.append(replace(it, waiting=replace(it.waiting, rank=rank)))
        self.workload = with_allowances(
            replace(workload, submissions=ranked), {}, quotas or {}, may_borrow=borrow
        )
        self.jobs = {it.waiting.job_id: it.waiting for it in ranked}
        self.passes = []
        self.stints = replay(self.workload, POLICIES[policy], self._decide)

    def _decide(self, queue, supplies, standing):
        assert len(self.passes) < 20 * len(self.jobs), "It does not come to an end."
        self.passes.append((standing, decisions := decide_round(queue, supplies, standing)))
        return decisions

    def moments(self):
        """What runs after each start."""
        for now in sorted({stint.started_at for stint in self.stints}):
            yield [it for it in self.stints if it.started_at <= now < it.ended_at]

    def refusals(self):
        for standing, decisions in self.passes:
            yield from (
                (standing, self.jobs[key], it) for key, it in decisions.items() if isinstance(it, NoRoom)
            )


@cache
def played(case, seed):
    return Played(seed, **CASES[case])


@every_seed
@every_case
def test_no_block_has_two_owners(case, seed):
    for stints in played(case, seed).moments():
        claims = Counter((seat.host.id, block) for it in stints for seat in it.seats for block in seat.blocks)
        assert max(claims.values()) == 1


@every_case
def test_a_replica_is_placed_whole_or_not_at_all(case):
    stints = [stint for seed in SEEDS for stint in played(case, seed).stints]
    for stint in stints:
        assert len({seat.host.id for seat in stint.seats}) == stint.submission.waiting.demand.nodes
        assert sum(len(seat.gpus) for seat in stint.seats) == stint.submission.gpus
    assert any(len(stint.seats) > 1 for stint in stints)


@every_seed
@pytest.mark.parametrize("case", ["quotas", "borrowing"])
def test_no_quota_is_passed(case, seed):
    """Only a project's may be, by preemptible runs that borrow."""
    play, peaks = played(case, seed), Counter()
    for stints in play.moments():
        held = Counter()
        for stint in stints:
            waiting = stint.submission.waiting
            held[play.workload.names[waiting.owner]] += stint.submission.gpus
            if waiting.rank.is_firm or case == "quotas":
                held[play.workload.names[waiting.owner.project]] += stint.submission.gpus
        peaks |= held
    assert all(peaks[name] <= most for name, most in QUOTAS.items()), peaks
    assert any(refusal.is_over_quota for _, _, refusal in play.refusals())


def _room_by(waiting, standing, hosts):
    """When it would fit if each job ran to its limit, and no other started."""
    for moment in sorted({standing.now, *(it.ends_by for it in standing.tenants)}):
        held = Counter()
        for tenant in standing.tenants:
            held[tenant.host_id] += tenant.gpu_count * (tenant.ends_by > moment)
        roomy = sum(SMALL.gpus - held[host] >= waiting.demand.resources.gpu.count.min for host in hosts)
        if roomy >= waiting.demand.nodes:
            return moment
    raise AssertionError("It never fits.")


@pytest.mark.parametrize("seed", range(4))
def test_backfill_never_delays_the_reserved_run(seed):
    """From one pass of its wait to the next, the time by which it is sure to start never moves back."""
    play = played("plain", seed)
    starts = {it.submission.waiting.job_id: it.started_at for it in play.stints}
    sure_by, backfilled = {}, 0
    for standing, decisions in play.passes:
        for job_id in sure_by.keys() & decisions.keys():
            moment = _room_by(play.jobs[job_id], standing, play.workload.hosts)
            assert moment <= (sure_by[job_id] or moment)
            assert starts[job_id] <= moment
            sure_by[job_id] = moment
            if isinstance(decisions[job_id], NoRoom):
                backfilled += sum(not isinstance(it, NoRoom) for it in decisions.values())
        for job_id, decision in decisions.items():
            if isinstance(decision, NoRoom) and decision.reserves:
                sure_by.setdefault(job_id, None)
    assert backfilled


@every_seed
def test_only_preemptible_runs_of_a_lower_rank_are_stopped(seed):
    play = played("preemption", seed)
    pairs = [(waiting, play.jobs[it]) for _, waiting, refusal in play.refusals() for it in refusal.victims]
    assert pairs
    assert all(not victim.rank.is_firm and victim.rank < waiting.rank for waiting, victim in pairs)


@every_seed
@pytest.mark.parametrize("case", ["preemption", "borrowing"])
def test_preemption_never_loops(case, seed):
    """Taking back a quota goes against rank, so two runs may meet again, but only once others come or go."""
    play = played(case, seed)
    arrivals = [it.submitted_at for it in play.workload.submissions]
    news = sorted(arrivals + [it.ended_at for it in play.stints if not it.was_preempted])
    meetings = Counter(
        (frozenset((waiting.job_id, victim)), bisect(news, standing.now))
        for standing, waiting, refusal in play.refusals()
        for victim in refusal.victims
    )
    assert set(meetings.values()) == {1}


@every_seed
def test_preempted_runs_come_back_and_do_all_their_work(seed):
    play = played("preemption", seed)
    work = dict.fromkeys(play.workload.submissions, timedelta())
    for it in play.stints:
        work[it.submission] += it.ended_at - it.started_at - it.submission.stop_duration * it.was_preempted
    assert work == {it: it.duration for it in play.workload.submissions}
