"""The run loop, driven by the sweeps alone: nothing here depends on a nudge arriving."""

from datetime import datetime, timedelta

import pytest
from django.db import connection

from dstackd.core.changes import Conflict
from dstackd.core.models import Event
from fleets.link.reports import Ended, Pulling, Started
from fleets.models import BlockClaim
from runs.models import Job, Run
from runs.reconciler import due_run_ids, reconcile_run
from tests.support.api import latest


@pytest.fixture(autouse=True)
def host(estate):
    return estate.add_host(blocks=2)


def state(api, run, job=0):
    run = api.get(run)
    return (
        run["status"],
        run["termination_reason"],
        latest(run, job)["status"],
        latest(run, job)["termination_reason"],
    )


def steps(api, **target):
    return [message.split(" -> ")[1].split()[0] for message in api.events(**target) if " -> " in message]


def test_a_task_too_quick_to_be_seen_running_shows_every_step_and_frees_its_block(api, estate, host):
    run = api.submit()
    estate.end(run)

    assert state(api, run) == ("done", "all_jobs_done", "done", "done_by_runner")
    assert steps(api, target_jobs=[latest(run)["id"]]) == [
        "provisioning",
        "pulling",
        "running",
        "terminating",
        "done",
    ]
    assert steps(api, target_runs=[run["id"]]) == ["provisioning", "running", "terminating", "done"]
    assert steps(api, target_instances=[str(host.id)])[-2:] == ["busy", "idle"]
    assert not BlockClaim.objects.exists()
    assert estate.allocation(run).encrypted_workload == ""


ENDINGS = {
    "a non-zero exit": ("exited", 3, "failed", "container_exited_with_error", "exited (3)"),
    "a failed start": ("failed_to_start", None, "failed", "executor_error", "error"),
    "the host's time limit": ("timed_out", 143, "terminated", "max_duration_exceeded", "terminated"),
    "the log quota": ("over_log_quota", 137, "failed", "log_quota_exceeded", "error"),
    "a failed pull": ("no_container", None, "failed", "creating_container_error", "error"),
    "a port that is taken": ("ports_taken", None, "failed", "ports_binding_failed", "error"),
    "a reboot": ("lost", None, "failed", "instance_unreachable", "error"),
}


@pytest.mark.parametrize(
    ("ending", "exit_status", "status", "reason", "shown"), ENDINGS.values(), ids=ENDINGS
)
def test_how_the_workload_ended_decides_the_job(api, estate, ending, exit_status, status, reason, shown):
    run = api.submit()
    estate.end(run, ending=ending, exit_status=exit_status)

    assert state(api, run) == ("failed", "job_failed", status, reason)
    assert (latest(api.get(run))["exit_status"], latest(api.get(run))["status_message"]) == (
        exit_status,
        shown,
    )


def test_a_lost_spot_instance_is_an_interruption(api, estate):
    estate.add_host("spot", spot=True)
    run = api.submit(spot_policy="spot")
    estate.end(run, ending="unreachable", exit_status=None)
    assert state(api, run)[3] == "interrupted_by_no_capacity"


def test_a_nul_in_a_hosts_error_fails_the_job_once_and_readably(api, estate):
    run = api.submit()
    estate.end(run, ending="failed_to_start", message="bad \0 byte")
    assert latest(api.get(run))["termination_reason_message"] == "bad \\0 byte"
    assert not due_run_ids(estate.now)


def test_a_stopped_job_keeps_its_block_until_its_workload_is_gone(api, estate):
    run = api.submit()
    estate.start(run)

    api.stop(run)
    estate.skip(hours=1)
    assert state(api, run) == ("terminating", "stopped_by_user", "terminating", "terminated_by_user")
    assert (estate.allocation(run).desired, BlockClaim.objects.count()) == ("stop", 1)

    estate.end(run, ending="stopped", exit_status=143)
    assert state(api, run) == ("terminated", "stopped_by_user", "terminated", "terminated_by_user")


def test_an_abort_overrides_a_stop_but_not_the_reverse(api, estate):
    run = api.submit()
    estate.start(run)
    for abort in (False, True, False):
        api.stop(run, abort=abort)
        estate.settle()

    assert estate.allocation(run).desired == "kill"
    estate.end(run, ending="stopped")
    assert state(api, run) == ("terminated", "aborted_by_user", "aborted", "aborted_by_user")


def test_a_run_stopped_in_the_queue_is_never_placed(api, estate):
    run = api.submit()
    api.stop(run)
    estate.settle()
    assert state(api, run)[::2] == ("terminated", "terminated")
    assert latest(api.get(run))["job_provisioning_data"] is None


def test_stopping_a_finished_run_and_reconciling_again_change_nothing(api, estate):
    run = api.submit()
    estate.end(run)
    before = api.get(run), Event.objects.count()

    api.stop(run, abort=True)
    reconcile_run(run["id"], now=estate.now)

    assert (api.get(run), Event.objects.count()) == before


def test_a_stop_wins_against_a_pass_that_has_already_loaded_the_run(api, estate):
    run = api.submit(retry=True)
    estate.start(run)
    estate.report(run, 0, Ended, ending="exited", started=True, exit_status=1, message="")

    def stop_before_the_jobs_load(execute, sql, *arguments):
        if sql.startswith('SELECT "runs_job"') and not stopped:
            stopped.append(api.stop(run))
        return execute(sql, *arguments)

    stopped = []
    with connection.execute_wrapper(stop_before_the_jobs_load), pytest.raises(Conflict):
        reconcile_run(run["id"], now=estate.now)
    assert BlockClaim.objects.count() == 1
    estate.settle()
    assert state(api, run)[:2] == ("terminated", "stopped_by_user")


def test_the_server_enforces_max_duration_if_the_host_does_not(api, estate):
    run = api.submit(max_duration="2m")
    estate.start(run)
    assert estate.workload(run)["max_seconds"] == 120

    estate.skip(seconds=110)
    assert estate.allocation(run).desired == "run"
    estate.skip(seconds=10)
    assert (estate.allocation(run).desired, due_run_ids(estate.now)) == ("stop", [])
    estate.end(run, ending="stopped")
    assert state(api, run)[3] == "max_duration_exceeded"


def test_a_job_that_ended_in_time_is_done_however_late_the_server_hears_of_it(api, estate):
    run = api.submit(max_duration="2m")
    estate.start(run)
    estate.skip(hours=1)
    estate.end(run)
    assert state(api, run)[0] == "done"


def test_a_job_shows_pulling_for_as_long_as_its_image_takes(api, estate):
    run = api.submit(max_duration="1m")
    estate.settle()
    estate.report(run, 0, Pulling)
    estate.skip(hours=1)
    assert (api.get(run)["status_message"], estate.allocation(run).desired) == ("pulling", "run")

    estate.report(run, 0, Started, ports={8000: 32768})
    estate.settle()
    job = latest(api.get(run))
    assert (job["status"], job["job_runtime_data"]["ports"]) == ("running", {"8000": 32768})


def test_a_job_that_keeps_crashing_climbs_the_ladder_and_lets_go_of_its_fleet(api, estate):
    run = api.submit(retry={"on_events": ["error"]})
    for attempt, pause in enumerate([15, 30, 60]):
        estate.end(run, exit_status=1)
        estate.skip(seconds=pause - 3)
        waiting = api.get(run)
        assert (waiting["status"], waiting["status_message"], waiting["fleet"]) == (
            "pending",
            "retrying",
            None,
        )
        estate.skip(seconds=3)
        assert latest(api.get(run))["submission_num"] == attempt + 1

    estate.end(run)
    submissions = api.get(run)["jobs"][0]["job_submissions"]
    assert [submission["status"] for submission in submissions] == ["failed"] * 3 + ["done"]


def test_after_a_job_has_run_the_retry_window_counts_from_its_end(api, estate):
    run = api.submit(retry={"duration": "1h"}, resources={"cpu": 16})
    estate.start(run)
    estate.skip(days=7)
    estate.end(run, exit_status=1)
    estate.start(api.submit(retry={"duration": "30d"}))

    estate.skip(minutes=59)
    assert state(api, run)[0] == "submitted"
    estate.skip(minutes=1)
    assert state(api, run)[:2] == ("failed", "retry_limit_exceeded")


def test_a_run_waiting_to_retry_can_be_stopped(api, estate):
    run = api.submit(retry=True)
    estate.end(run, exit_status=1)
    api.stop(run)
    estate.skip(minutes=1)
    assert (state(api, run)[0], Job.objects.count()) == ("terminated", 1)


class TestTwoNodes:
    @pytest.fixture(autouse=True)
    def cluster(self, estate):
        for _ in range(2):
            estate.add_host("cluster", cluster=True, gpus=2)

    @pytest.mark.parametrize("order", [(0, 1), (1, 0)])
    def test_the_run_finishes_once_whichever_job_ends_first(self, api, estate, order):
        run = api.submit(nodes=2, retry=True)
        estate.start(run, 0)
        estate.start(run, 1)
        for job in order:
            estate.end(run, job)
        assert steps(api, target_runs=[run["id"]]) == ["provisioning", "running", "terminating", "done"]

    def test_a_failure_stops_the_other_job(self, api, estate):
        run = api.submit(nodes=2)
        estate.end(run, 1, exit_status=1)
        assert state(api, run) == ("terminating", "job_failed", "terminating", "terminated_by_server")

    def test_master_done_ends_the_workers_as_done(self, api, estate):
        run = api.submit(nodes=2, stop_criteria="master-done")
        estate.end(run, 0)
        estate.end(run, 1, ending="stopped", exit_status=143)
        assert state(api, run, 1) == ("done", "all_jobs_done", "done", "done_by_runner")

    def test_a_retry_restarts_the_whole_replica_once_all_of_it_is_gone(self, api, estate):
        run = api.submit(nodes=2, retry=True)
        estate.end(run, 1, exit_status=1)
        estate.skip(minutes=1)
        assert (Job.objects.count(), estate.allocation(run, 0).desired) == (2, "stop")

        estate.end(run, 0, ending="stopped")
        assert (
            list(Job.objects.current().values_list("submission_num", "status")) == [(1, "provisioning")] * 2
        )

    def test_each_job_knows_its_place(self, api, estate):
        run = api.submit(nodes=2)
        estate.settle()
        env = estate.workload(run, 1)["env"]
        names = ("NODE_RANK", "NODES_NUM", "GPUS_PER_NODE", "GPUS_NUM")
        assert [env[f"DSTACK_{name}"] for name in names] == ["1", "2", "2", "4"]


class TestSchedule:
    DAILY = {"cron": "0 0 * * *"}

    def skip_to_trigger(self, api, estate, run):
        trigger = datetime.fromisoformat(api.get(run)["next_triggered_at"])
        estate.skip(seconds=(trigger - estate.now).total_seconds() - 5)
        assert api.get(run)["status"] == "pending"
        estate.skip(seconds=5)
        return trigger

    def test_it_runs_at_each_trigger_whatever_the_last_outcome(self, api, estate):
        run = api.submit(schedule=self.DAILY)
        assert (run["status"], run["jobs"]) == ("pending", [])

        triggers = []
        for exit_status in (0, 1, 0):
            triggers.append(self.skip_to_trigger(api, estate, run))
            estate.end(run, exit_status=exit_status)

        assert triggers[2] - triggers[0] == timedelta(days=2)
        assert state(api, run) == ("pending", None, "done", "done_by_runner")

    def test_a_stop_ends_it_for_good(self, api, estate):
        run = api.submit(schedule=self.DAILY)
        api.stop(run)
        estate.skip(days=2)
        assert (api.get(run)["status"], api.get(run)["next_triggered_at"], Job.objects.count()) == (
            "terminated",
            None,
            0,
        )

    def test_its_retry_window_counts_from_the_trigger(self, api, estate):
        estate.skip(days=3)
        run = api.submit(schedule={"cron": "0 0 1 1 *"}, retry={"duration": "2h"}, resources={"gpu": 1})
        Run.objects.update(resume_at=estate.now + timedelta(days=1), due_at=estate.now + timedelta(days=1))
        self.skip_to_trigger(api, estate, run)

        estate.skip(minutes=119)
        assert state(api, run)[0] == "submitted"
        estate.skip(minutes=1)
        assert state(api, run) == ("pending", None, "failed", "failed_to_start_due_to_no_capacity")


def test_an_error_that_does_not_pass_ends_that_run_alone(api, estate):
    broken, healthy = api.submit(), api.submit()
    estate.start(broken)
    Job.objects.filter(run_id=broken["id"]).update(spec={"unreadable": True})

    for _ in range(3):
        reconcile_run(broken["id"], now=estate.now)
    estate.end(broken, ending="stopped")
    estate.end(healthy)

    assert state(api, broken) == ("failed", "server_error", "terminated", "terminated_by_server")
    assert (state(api, healthy)[0], BlockClaim.objects.count()) == ("done", 0)


def test_running_and_finished_runs_cost_the_sweep_nothing(api, estate):
    estate.end(api.submit())
    estate.start(api.submit())
    assert due_run_ids(estate.now + timedelta(days=365)) == []
