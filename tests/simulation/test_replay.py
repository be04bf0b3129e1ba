from xml.etree import ElementTree

import pytest

from dstackd.command.simulate_options import POLICY_NAMES
from dstackd.core.errors import Refused
from dstackd.simulation.figures import Waits, measure
from dstackd.simulation.generator import START
from dstackd.simulation.plot import as_svg
from dstackd.simulation.policies import POLICIES, with_allowances
from dstackd.simulation.replay import replay
from tests.simulation.workloads import HOUR, generated, job, on_one_host


def starts(workload, policy):
    """The hour of each job's last start."""
    found = {it.submission: (it.started_at - START) / HOUR for it in replay(workload, POLICIES[policy])}
    return [found.get(submission) for submission in workload.submissions]


# Half of the host is taken for 4 hours. A job wants all of it, and a short and a long one want a GPU.
BEHIND_A_BIG_ONE = on_one_host(
    job(0, 4, gpus=2, limit=5), job(1, 1), job(2, 1, gpus=1, limit=2), job(2, 6, gpus=1, limit=8)
)
BEHIND_A_BUSY_PROJECT = on_one_host(job(0, 2), job(0.5, 1), job(1, 1, project=2))


@pytest.mark.parametrize(
    ("workload", "policy", "expected"),
    [
        (BEHIND_A_BIG_ONE, "backfill", [0, 4, 2, 5]),
        (BEHIND_A_BIG_ONE, "strict", [0, 4, 5, 5]),
        (BEHIND_A_BIG_ONE, "greedy", [0, 8, 2, 2]),
        (BEHIND_A_BUSY_PROJECT, "strict", [0, 2, 3]),
        (BEHIND_A_BUSY_PROJECT, "greedy", [0, 3, 2]),
    ],
)
def test_each_policy_orders_jobs_in_its_own_way(workload, policy, expected):
    assert starts(workload, policy) == expected


def test_use_counts_for_less_as_it_ages():
    def second_project_goes_first(*, later):
        past = job(0, 8, project=2), job(8 + later, 2), job(9 + later, 1), job(9.5 + later, 1, project=2)
        *_, first, second = starts(on_one_host(*past), "greedy")
        return second < first

    assert not second_project_goes_first(later=0)
    assert second_project_goes_first(later=72)


def test_on_the_ladder_a_job_tries_only_when_its_pause_ends():
    _, waiter = starts(on_one_host(job(0, 1), job(0, 1)), "ladder")
    assert waiter * 3600 == pytest.approx(15 + 30 + 60 + 120 + 300 + 6 * 600)


def test_a_preempted_job_takes_its_time_to_stop_and_keeps_its_place():
    workload = on_one_host(job(0, 3, is_firm=False), job(0.5, 1, is_firm=False), job(1, 1))
    assert starts(workload, "backfill") == pytest.approx([2 + 5 / 60, 4 + 5 / 60, 1 + 5 / 60])


@pytest.mark.parametrize("policy", POLICY_NAMES)
def test_jobs_that_can_never_start_are_counted_and_hold_up_nobody(policy):
    workload = on_one_host(job(0, 1, gpus=5), job(0, 1, project=2), job(1, 1))
    workload = with_allowances(workload, {}, {"p2": 3})
    assert starts(workload, policy) == [None, None, 1]
    assert measure(workload, replay(workload, POLICIES[policy])).never_started == 2


def test_the_figures_count_only_the_measured_hours():
    workload = on_one_host(job(0, 6, gpus=1), job(1, 8, project=2), job(5, 1, project=2))
    workload = with_allowances(workload, {"p2": 3}, {})

    figures = measure(workload, replay(workload, POLICIES["strict"]))

    assert figures.utilization == pytest.approx((6 + 4 * 4) / 40)
    assert (figures.timeline[0], figures.timeline[-1]) == pytest.approx((0.25, 1))
    assert figures.waits == [Waits(1, 1, 0, 0, 0, starved=0), Waits(4, 2, 5, 9, 9, starved=1)]
    assert [(it.project, it.got, it.due) for it in figures.shares] == [
        ("p1", 6 / 22, 0.25),
        ("p2", 16 / 22, 0.75),
    ]
    assert (figures.cost, figures.idle_cost, figures.unit_cost) == pytest.approx((80, 36, 80 / 22))


def test_weights_divide_a_cluster_that_all_want_more_of():
    jobs = [job(0, 1, gpus=1, project=project) for _ in range(80) for project in (1, 2)]
    workload = with_allowances(on_one_host(*jobs, hours=20), {"p2": 3}, {})
    assert measure(workload, replay(workload, POLICIES["backfill"])).widest_gap < 0.05


def test_an_unknown_name_is_refused():
    with pytest.raises(Refused, match=r"no project or user 'p3'\. It has: p1, p1/u1"):
        with_allowances(generated(), {}, {"p3": 1})


def test_a_generated_workload_has_the_load_and_the_skew_that_were_asked_for():
    workload = generated(load=1.2, skew=3, days=10)
    gpu_hours = dict.fromkeys(("p1", "p2"), 0)
    for it in workload.submissions:
        gpu_hours[workload.names[it.waiting.owner.project]] += it.gpus * it.duration / HOUR
        assert it.waiting.time_limit > it.duration
    assert gpu_hours == pytest.approx({"p1": 0.9 * 24 * 240, "p2": 0.3 * 24 * 240})


def test_the_plot_shows_any_name_and_a_replay_in_which_nothing_ran():
    workload = on_one_host(job(0, 1, gpus=5))
    picture = as_svg(workload, {"<a&b>": measure(workload, [])})
    assert "<a&b>" in ElementTree.fromstring(picture).itertext()
