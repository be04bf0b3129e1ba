from datetime import timedelta

import pytest
from django.db import connection

from dstackd.core.changes import Conflict
from fleets.link.reports import Ended
from runs.decisions.dependencies import Readiness, Step, decide_readiness
from runs.models import Job, Run
from runs.reconciler import due_run_ids, reconcile_run
from tests.support.api import latest, task
from tests.support.browser import Console

SERVICE = {"type": "service", "port": 8000}
NIGHTLY = {"schedule": {"cron": "0 2 * * *"}}
READINESS = {
    "nothing is needed": ({}, Readiness(Step.GO)),
    "all are done": ({"a": "done", "b": "done"}, Readiness(Step.GO)),
    "ending is not done": (
        {"a": "done", "b": "terminating"},
        Readiness(Step.WAIT, "Run 'b' is not done yet"),
    ),
    "several": ({"a": "pending", "b": "running"}, Readiness(Step.WAIT, "Runs 'a', 'b' are not done yet")),
    "one failure is enough": (
        {"a": "running", "b": "failed"},
        Readiness(Step.FAIL, "Run 'b', which it waited for, has failed"),
    ),
    "so is a stop": ({"a": "terminated"}, Readiness(Step.FAIL, "Run 'a', which it waited for, was stopped")),
}


def after(names):
    return {"tags": {"dstackd-after": names}}


def shown(api, run):
    fresh = api.get(run)
    return fresh["status"], fresh["error"] or fresh["status_message"]


@pytest.fixture
def prepare(api, estate):
    """A run of that name, which is running."""
    estate.add_host(blocks=8, docker=True)
    estate.start(run := api.submit(name="prepare"))
    return run


@pytest.mark.parametrize(("needed", "expected"), READINESS.values(), ids=READINESS.keys())
def test_readiness_follows_the_needed_runs(needed, expected):
    assert decide_readiness(needed) == expected


def test_a_run_says_what_it_waits_for_and_starts_with_the_end_of_the_last(admin, api, estate, prepare):
    fetch = api.submit(name="fetch")
    train = api.submit(name="train", **after("prepare fetch"))
    assert shown(api, train) == ("pending", "waiting: runs 'prepare', 'fetch' are not done yet")

    estate.end(prepare)
    assert shown(api, train) == ("pending", "waiting: run 'fetch' is not done yet")
    assert "Run 'fetch' is not done yet." in Console(admin).read(Run.objects.get(name="train"))
    assert due_run_ids(estate.now + timedelta(days=1)) == []

    api.post("runs/delete", {"runs_names": ["prepare"]})
    estate.end(fetch)
    assert shown(api, train) == ("provisioning", "provisioning")
    assert api.submit(**after("fetch"))["status"] == "submitted"


def test_runs_that_are_released_together_start_in_the_order_of_their_submission(api, estate, prepare):
    runs = [api.submit(retry=True, resources={"cpu": 4}, **after("prepare")) for _ in range(10)]
    estate.end(prepare)
    assert [api.get(run)["status"] for run in runs] == ["provisioning"] * 4 + ["submitted"] * 6


def test_an_older_client_can_read_the_log_of_a_run_that_failed_while_it_was_held(api, estate, prepare):
    train = api.submit(name="train", **after("prepare"))
    estate.end(prepare, exit_status=1)
    told = api.post("runs/get", {"id": train["id"]}, headers={"X-API-VERSION": "0.20.7"})
    poll = {"run_name": "train", "job_submission_id": latest(told)["id"]}

    assert api.post("logs/poll", poll)["logs"] == []
    assert api.post("logs/poll", poll | {"diagnose": True})["logs"]
    api.refused("logs/poll", {"run_name": "prepare", "job_submission_id": prepare["id"]})


def test_the_retry_window_counts_from_the_release(api, estate, prepare):
    train = api.submit(resources={"gpu": 0, "cpu": 16}, retry={"duration": "10m"}, **after("prepare"))
    estate.start(api.submit(name="hog"))
    estate.skip(hours=1)

    estate.end(prepare)
    estate.skip(minutes=9)
    assert api.get(train)["status"] == "submitted"
    estate.skip(minutes=2)
    assert api.get(train)["termination_reason"] == "retry_limit_exceeded"


def test_without_retry_a_released_run_waits_for_room(api, estate, prepare):
    train = api.submit(resources={"gpu": 0, "cpu": 16}, **after("prepare"))
    estate.start(hog := api.submit(name="hog"))
    estate.end(prepare)
    estate.skip(days=1)
    estate.end(hog)
    assert api.get(train)["status"] == "provisioning"


def test_a_failure_goes_down_the_chain_whatever_retry_says(admin, api, estate, prepare):
    train = api.submit(name="train", retry=True, **after("prepare"))
    serve = api.submit(name="serve", **SERVICE, **after("train"))

    estate.end(prepare, exit_status=1)
    late = api.submit(**after("prepare"))
    estate.settle()

    assert (
        shown(api, train) == shown(api, late) == ("failed", "Run 'prepare', which it waited for, has failed")
    )
    assert shown(api, serve) == ("failed", "Run 'train', which it waited for, has failed")
    assert "Run 'train', which it waited for, has failed." in Console(admin).read(
        Run.objects.get(name="serve")
    )
    assert (Job.objects.count(), due_run_ids(estate.now)) == (1, [])


def test_a_held_run_can_be_stopped_and_stays_so(api, estate, prepare):
    train = api.submit(name="train", **after("prepare"))
    report = api.submit(**after("train"))

    api.stop(train)
    estate.end(prepare)

    assert shown(api, train) == ("terminated", "terminated")
    assert shown(api, report) == ("failed", "Run 'train', which it waited for, was stopped")


def test_a_retry_of_the_needed_run_is_no_failure(api, estate, prepare):
    flaky = api.submit(name="flaky", retry=True)
    train = api.submit(**after("flaky"))

    estate.end(flaky, exit_status=1)
    estate.skip(minutes=1)
    assert api.get(train)["status"] == "pending"
    estate.end(flaky)
    assert api.get(train)["status"] == "provisioning"


def test_a_service_stays_held_through_an_update_and_keeps_no_tie_to_the_name(api, estate, prepare):
    def update(command):
        spec = task(command, name="serve", **SERVICE, **after("prepare"))
        return api.post("runs/apply", {"plan": {"run_spec": spec}, "force": True})

    serve = update("first")
    update("second")
    estate.settle()
    assert (api.get(serve)["jobs"], due_run_ids(estate.now)) == ([], [])

    estate.end(prepare)
    assert "second" in api.get(serve)["jobs"][0]["job_spec"]["commands"][-1]
    api.post("runs/delete", {"runs_names": ["prepare"]})
    assert update("third")["deployment_num"] == 2


def test_running_again_looks_the_names_up_afresh(api, estate, prepare):
    api.submit(name="train", **after("prepare"))
    estate.end(prepare, exit_status=1)
    mended = api.submit(name="prepare")

    again = api.post("runs/run_again", {"run_name": "train"})
    assert again["status"] == "pending"
    estate.end(mended)
    assert api.get(again)["status"] == "provisioning"


def test_what_could_never_start_is_refused_at_plan_and_submit(api, estate, prepare):
    api.submit(name="serve", **SERVICE)
    api.submit(name="nightly", **NIGHTLY)
    api.submit(name="train", **after("prepare"))
    api.submit(name="report", **after("train"))
    cycle = "cycle: 'prepare' after 'report' after 'train' after 'prepare'"
    cases = {
        "names 'typo', 'other', but project 'main' has no such run": task(**after("prepare typo other")),
        "Run 'loop' cannot wait for itself": task(name="loop", **after("loop")),
        cycle: task(name="prepare", **after("report")),
        "names 'serve', which goes on until it is stopped": task(**after("serve")),
        "names 'nightly', which goes on until it is stopped": task(**after("nightly")),
        "A run with a `schedule` cannot have the tag": task(**NIGHTLY, **after("prepare")),
    }

    for cause, spec in cases.items():
        assert cause in api.refused("runs/get_plan", {"run_spec": spec}).message
        assert cause in api.refused("runs/apply", {"plan": {"run_spec": spec}}).message
    estate.end(prepare)
    api.post("runs/delete", {"runs_names": ["prepare"]})
    assert cycle in api.refused("runs/apply", {"plan": {"run_spec": cases[cycle]}}).message


def test_a_run_submitted_during_the_last_pass_of_the_needed_one_is_not_missed(api, estate, prepare):
    estate.report(prepare, 0, Ended, ending="exited", started=True, exit_status=0, message="")
    submitted = []

    def submit_before_the_jobs_load(execute, sql, *arguments):
        if sql.startswith('SELECT "runs_job"') and not submitted:
            submitted.append(None)
            submitted.append(api.submit(**after("prepare")))
        return execute(sql, *arguments)

    with connection.execute_wrapper(submit_before_the_jobs_load), pytest.raises(Conflict):
        reconcile_run(prepare["id"], now=estate.now)
    estate.settle()

    assert api.get(submitted[1])["status"] == "provisioning"


def test_the_release_needs_no_sweep(api, estate, prepare, monkeypatch, django_capture_on_commit_callbacks):
    train = api.submit(**after("prepare"))
    estate.report(prepare, 0, Ended, ending="exited", started=True, exit_status=0, message="")
    nudges = [("process_run", prepare["id"])]
    monkeypatch.setattr("dstackd.core.changes.send_nudges", lambda sent, _: nudges.extend(sent))

    for name, subject_id in nudges:
        if name == "process_run":
            with django_capture_on_commit_callbacks(execute=True):
                reconcile_run(subject_id, now=estate.now)

    assert api.get(train)["status"] == "submitted"
    assert nudges[-1][0] == "process_domain"
