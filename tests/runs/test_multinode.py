"""The rules for a task with several nodes. `test_lifecycle.py` has those for its plain endings."""

import pytest

from fleets.link.reports import Ended, Pulling
from fleets.models import Allocation
from tests.support.api import latest

# For each order, the jobs that start early and those that start late.
ORDERS = {"master-first": ([0], [1, 2]), "workers-first": ([1, 2], [0])}


@pytest.fixture(autouse=True)
def cluster(estate):
    for _ in range(3):
        estate.add_host("cluster", cluster=True)


def desires(estate, run):
    estate.settle()
    return [estate.allocation(run, job).desired for job in range(len(run["jobs"]))]


def held(estate, run):
    return [job for job, desired in enumerate(desires(estate, run)) if desired == "hold"]


def end_unstarted(estate, run, *jobs, ending="stopped"):
    for job in jobs:
        estate.report(run, job, Ended, ending=ending, started=False, exit_status=None, message="")
    estate.settle()


def reasons(api, run):
    run = api.get(run)
    return [run["status"], *(latest(run, job)["termination_reason"] for job in range(len(run["jobs"])))]


@pytest.mark.parametrize("order", ORDERS)
def test_late_nodes_start_once_every_early_one_runs(api, estate, order):
    early, late = ORDERS[order]
    run = api.submit(nodes=3, startup_order=order)
    estate.settle()
    for job in early:
        estate.report(run, job, Pulling)

    for job in early:
        assert held(estate, run) == late
        estate.start(run, job)

    assert desires(estate, run) == ["run"] * 3


@pytest.mark.parametrize(
    ("nodes", "order"), [(3, None), (3, "any"), (1, "master-first"), (1, "workers-first")]
)
def test_no_node_waits_without_an_order_or_another_node(api, estate, nodes, order):
    assert held(estate, api.submit(nodes=nodes, startup_order=order)) == []


def test_an_early_node_that_is_done_before_it_is_seen_running_lets_the_others_start(api, estate):
    run = api.submit(nodes=2, startup_order="workers-first")
    estate.end(run, 1)
    assert desires(estate, run)[0] == "run"


def test_held_nodes_never_start_if_an_early_one_fails(api, estate):
    run = api.submit(nodes=2, startup_order="master-first")
    estate.end(run, 0, exit_status=1)
    assert desires(estate, run)[1] == "stop"

    end_unstarted(estate, run, 1)
    assert reasons(api, run) == ["failed", "container_exited_with_error", "terminated_by_server"]


def test_a_held_node_that_cannot_get_ready_fails_the_run(api, estate):
    run = api.submit(nodes=2, startup_order="master-first")
    estate.settle()
    end_unstarted(estate, run, 1, ending="no_container")
    assert (api.get(run)["termination_reason"], desires(estate, run)[0]) == ("job_failed", "stop")


@pytest.mark.parametrize(("abort", "desired"), [(False, "stop"), (True, "kill")])
def test_a_stop_reaches_held_nodes_and_a_late_start_does_not_undo_it(api, estate, abort, desired):
    run = api.submit(nodes=2, startup_order="master-first")
    estate.settle()
    api.stop(run, abort=abort)
    estate.start(run, 0)
    assert desires(estate, run) == [desired] * 2

    estate.end(run, 0, ending="stopped")
    end_unstarted(estate, run, 1)
    assert api.get(run)["status"] == "terminated"


def test_a_master_that_is_done_at_once_ends_its_held_workers_as_done(api, estate):
    run = api.submit(nodes=2, startup_order="master-first", stop_criteria="master-done")
    estate.end(run, 0)
    assert desires(estate, run)[1] == "stop"

    end_unstarted(estate, run, 1)
    assert reasons(api, run) == ["done", "done_by_runner", "done_by_runner"]


def test_a_retry_reruns_a_node_that_was_done_in_the_same_order_and_with_a_new_key(api, estate):
    run = api.submit(nodes=2, startup_order="workers-first", retry=True)
    estate.settle()
    first_key = estate.workload(run)["peers"]["public_key"]
    estate.end(run, 1)
    estate.end(run, 0, exit_status=1)

    estate.skip(minutes=1)

    assert desires(estate, run) == ["hold", "run"]
    [key] = {estate.workload(run, job)["peers"]["public_key"] for job in range(2)}
    assert key != first_key


def test_a_task_takes_no_host_until_it_can_have_all(api, estate):
    other = api.submit()
    estate.start(other)
    run = api.submit(nodes=3, retry=True)
    estate.settle()
    assert (api.get(run)["status"], Allocation.objects.count()) == ("submitted", 1)

    estate.end(other)
    assert desires(estate, run) == ["run"] * 3


def test_the_hostfile_has_a_slot_for_each_gpu(api, estate):
    for number, gpus in enumerate((2, 4)):
        estate.answer(estate.add_host("gpus", cluster=True), gpus=gpus, addresses=[f"10.0.1.{number}"])
    run = api.submit(nodes=2, fleets=["gpus"])
    estate.settle()
    assert estate.workload(run, 1)["files"]["DSTACK_MPI_HOSTFILE"] == "10.0.1.0 slots=2\n10.0.1.1 slots=4\n"
