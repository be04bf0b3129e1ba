import re
import threading
from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from dstackd.core.errors import Refused
from dstackd.core.models import Event
from runs.holds import BATCH_SIZE
from runs.models import ParameterSweep, Run
from runs.parameter_sweeps.reconciler import due_parameter_sweep_ids
from runs.queue import waiting_project_ids
from runs.reconciler import due_run_ids
from tests.core.policies.conftest import use_policies
from tests.core.racing import at_once
from tests.runs.test_code import FILES, with_files
from tests.runs.test_dependencies import NIGHTLY, SERVICE, after
from tests.support.api import task
from tests.support.browser import Console
from tests.support.code import upload
from tests.support.waiting import wait_until

__all__ = ["use_policies"]

SUBMIT = "parameter_sweeps/submit"


def grid(size, spec=None, **fields):
    return {"name": "grid", "run_spec": spec or task(), "envs": [{"SEED": n} for n in range(size)]} | fields


def member(api, num):
    return api.post("runs/get", {"run_name": f"grid-{num}"})


def progress(api):
    sweep = api.post("parameter_sweeps/get", {"name": "grid"})
    return sweep["status"], {status: count for status, count in sweep["counts"].items() if count}


def test_runs_take_turns_in_order_each_with_its_own_environment(api, estate):
    estate.add_host(blocks=8)
    api.post(SUBMIT, grid(4, task(env={"SEED": "none", "DATA": "all"}), max_running=2))
    estate.settle()

    assert progress(api) == ("running", {"pending": 2, "provisioning": 2})
    assert member(api, 2)["status_message"] == "waiting: parameter sweep 'grid' runs 2 at a time"
    assert member(api, 1)["jobs"][0]["job_spec"]["env"] == {"SEED": "1", "DATA": "all"}

    estate.end(member(api, 1), exit_status=1)
    assert [member(api, num)["status"] for num in (2, 3)] == ["provisioning", "pending"]
    for num in (0, 2, 3):
        estate.end(member(api, num))
    assert progress(api) == ("failed", {"done": 3, "failed": 1})
    assert api.post("parameter_sweeps/get", {"name": "grid"})["failed_runs"] == ["grid-1"]


def test_a_run_is_stored_as_it_would_be_alone(api):
    spec = with_files(upload(api, FILES).json["id"]) | {"run_name": "grid-0"}
    spec["configuration"] |= {"name": "grid-0", "priority": 7, "env": {"SEED": "0"}}
    api.post(SUBMIT, grid(1, spec))
    columns = ("spec", "given_spec", "priority", "repo_name", "user", "uploads")
    stored = list(Run.objects.values_list(*columns))
    Run.objects.update(name="aside")

    alone = api.post("runs/apply", {"plan": {"run_spec": spec}})

    assert list(Run.objects.filter(id=alone["id"]).values_list(*columns)) == stored


def test_runs_wait_for_room_without_retry(api, estate):
    estate.add_host()
    api.post(SUBMIT, grid(2))
    estate.skip(days=3)
    assert progress(api) == ("running", {"submitted": 1, "provisioning": 1})

    for _ in range(2):
        estate.end({"id": Run.objects.get(status="provisioning").id})
    assert progress(api) == ("done", {"done": 2})


def test_runs_that_get_their_turns_together_start_in_order(api, estate):
    estate.add_host(blocks=4)
    api.post(SUBMIT, grid(12))
    estate.settle()
    assert set(Run.objects.filter(status="provisioning").values_list("member_num", flat=True)) == {0, 1, 2, 3}


def test_a_repeat_changes_nothing_and_another_request_needs_another_name(api, api_as, estate):
    first = api.post(SUBMIT, grid(3))
    events = Event.objects.count()

    assert api.post(SUBMIT, grid(3)) == first
    assert (Run.objects.count(), Event.objects.count()) == (3, events)
    assert "exists already" in api.refused(SUBMIT, grid(4)).message
    assert "exists already" in api_as("ann", "user").refused(SUBMIT, grid(3)).message


def test_one_bad_run_refuses_them_all_by_name(api):
    api.post("secrets/create_or_update", {"name": "known", "value": "x" * 3000})
    api.submit(name="taken-1")
    known, login = {"KEY": "${{ secrets.known }}"}, {"username": "ann", "password": "${{ env.KEY }}"}
    cases = {
        "'grid-1', of `envs[1]`: Secret 'typo' does not": grid(
            0, envs=[known, {"KEY": "${{ secrets.typo }}"}]
        ),
        "`envs[1]`: A value in `env` is over the limit": grid(0, envs=[known, {"KEY": known["KEY"] * 50}]),
        "`envs[1]`: `env` has no value for KEY": grid(0, task(env=["KEY"]), envs=[known, {}]),
        "`envs[1]`: `registry_auth` can refer": grid(
            0, task(image="x", registry_auth=login), envs=[known, {}]
        ),
        "`working_dir` must start with": grid(2, task(working_dir="here")),
        "`dstackd-typo` is not supported": grid(2, task(tags={"dstackd-typo": "1"})),
        "has no such run": grid(2, task(**after("typo"))),
        "'taken-1' cannot wait for itself": grid(2, task(**after("taken-1")), name="taken"),
        "needs runs that end": grid(2, task(**SERVICE)),
        "without a `schedule`": grid(2, task(**NIGHTLY)),
        "needs the names of runs that exist: 'taken-1'": grid(3, name="taken"),
        "-10' cannot be the name of a run": grid(11, name="n" * 39),
        "cannot be the name of a parameter sweep": grid(1, name="Grid"),
    }

    for cause, body in cases.items():
        assert cause in api.refused(SUBMIT, body).message
    for body in (grid(0), grid(10_001), grid(1, max_running=0), grid(0, envs=[{"A=B": "c"}])):
        api.refused(SUBMIT, body, status=422)
    assert (Run.objects.count(), ParameterSweep.objects.count()) == (1, 0)


def test_a_request_that_would_store_too_much_is_refused(api, monkeypatch):
    monkeypatch.setattr("runs.parameter_sweeps.members.MAX_SPECS_MIB", 1)
    monkeypatch.setattr("runs.parameter_sweeps.members.MAX_LINKS", 3)
    api.submit(name="prepare")

    assert "Submit 10 or fewer" in api.refused(SUBMIT, grid(20, task("x" * 100_000))).message
    assert "Submit 3 or fewer" in api.refused(SUBMIT, grid(20, task(**after("prepare")))).message


def test_policies_judge_each_run(api, use_policies):
    def policy(proposal):
        configuration = proposal.spec["configuration"]
        seed = int(configuration["env"]["SEED"])
        if seed == 3:
            raise Refused("Three is unlucky")
        configuration.update({1: {"priority": 9}, 2: {"working_dir": "here"}}.get(seed, {}))
        return proposal.spec

    use_policies(first=policy)

    assert (
        "`envs[1]`: Policy 'first' refuses"
        in api.refused(SUBMIT, grid(0, envs=[["SEED=0"], ["SEED=3"]])).message
    )
    assert "`envs[2]`: `working_dir` must start" in api.refused(SUBMIT, grid(3)).message
    api.post(SUBMIT, grid(2))
    runs = Run.objects.order_by("name")
    assert [(run.priority, run.given_spec is not None) for run in runs] == [(0, False), (9, True)]


def test_held_runs_cost_neither_queries_nor_passes(api, estate):
    estate.add_host(blocks=2)
    queries = []
    for name, size in (("few", 2), ("many", 200)):
        with CaptureQueriesContext(connection) as captured:
            api.post(SUBMIT, grid(size, name=name, max_running=1))
            estate.settle()
        queries.append(sum('"runs_run"' in query["sql"] for query in captured))

    assert queries[0] == queries[1]
    later = estate.now + timedelta(days=1)
    assert [*due_run_ids(later), *due_parameter_sweep_ids(later), *waiting_project_ids()] == []


@pytest.mark.parametrize(
    ("exit_status", "expected"),
    [
        (0, ("running", {"pending": BATCH_SIZE - 1, "provisioning": 2})),
        (1, ("failed", {"failed": BATCH_SIZE + 1})),
    ],
)
def test_all_of_them_may_wait_for_another_run(api, estate, exit_status, expected):
    estate.add_host(blocks=8)
    prepare = api.submit(name="prepare")
    api.post(SUBMIT, grid(BATCH_SIZE + 1, task(**after("prepare")), max_running=2))
    estate.settle()
    assert member(api, 0)["status_message"] == "waiting: run 'prepare' is not done yet"

    estate.end(prepare, exit_status=exit_status)

    assert progress(api) == expected
    assert not Run.objects.filter(held_for="runs", finished_at=None).exists()


def test_a_stop_ends_those_that_run_and_those_that_wait(api, estate):
    estate.add_host(blocks=8)
    api.post(SUBMIT, grid(BATCH_SIZE + 5, max_running=1))
    estate.start(first := member(api, 0))

    api.post("parameter_sweeps/stop", {"name": "grid"})
    estate.settle()
    assert progress(api) == ("terminating", {"terminating": 1, "terminated": BATCH_SIZE + 4})
    assert estate.allocation(first).desired == "stop"

    for abort in (True, False):
        api.post("parameter_sweeps/stop", {"name": "grid", "abort": abort})
    estate.settle()
    assert estate.allocation(first).desired == "kill"
    estate.end(first)
    assert progress(api) == ("terminated", {"terminated": BATCH_SIZE + 5})
    assert "does not exist" in api.refused("parameter_sweeps/stop", {"name": "typo"}).message


def test_stopping_one_run_passes_its_turn_on_but_makes_no_new_one(api, estate):
    estate.add_host(blocks=8)
    api.post(SUBMIT, grid(4, max_running=1))
    estate.settle()

    api.stop(member(api, 1))
    estate.settle()
    assert progress(api) == ("running", {"provisioning": 1, "terminated": 1, "pending": 2})
    api.stop(member(api, 0))
    estate.end(member(api, 0))
    assert [member(api, num)["status"] for num in (2, 3)] == ["provisioning", "pending"]


def test_the_admin_shows_its_progress_and_stops_it(admin, api, estate):
    estate.add_host()
    api.post(SUBMIT, grid(3, max_running=1))
    estate.end(member(api, 0), exit_status=1)
    console, sweep = Console(admin), ParameterSweep.objects.get()

    page = console.read(sweep)
    assert [f"grid-{num}" in page for num in range(3)] == [True, True, False]
    assert "Stopping 1 parameter sweep." in console.act("stop", sweep).text
    estate.settle()
    assert member(api, 2)["termination_reason"] == "stopped_by_user"


def test_a_sweep_is_refused_above_its_users_limits(api):
    api.post("allowances/set", {"max_priority": 5})
    assert b"max_priority" in api.request(SUBMIT, grid(2, task(priority=6))).content
    assert not Run.objects.exists()


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("last_to_wait", ["sweep", "run"])
def test_a_run_and_a_sweep_that_want_one_name_at_once_get_one_refusal_by_name(api, last_to_wait):
    """The sweep has the name and wants the project's lock. The run has that lock and wants the name."""
    holding = {"sweep": threading.Event(), "run": threading.Event()}

    def holds_up_the_other():
        with connection.cursor() as cursor:
            cursor.execute("SELECT 1 FROM pg_locks WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))")
            return cursor.fetchone()

    def send(who, path, body, *, pausing_at):
        def pause(execute, sql, *arguments):
            if re.match(pausing_at, sql) and not holding[who].is_set():
                holding[who].set()
                assert holding["run"].wait(60)
                if who == last_to_wait:
                    wait_until(holds_up_the_other)
            return execute(sql, *arguments)

        with connection.cursor() as cursor:
            cursor.execute("SET idle_in_transaction_session_timeout = 0")
            if who == last_to_wait:  # So it is the one that PostgreSQL turns back.
                cursor.execute("SET deadlock_timeout = '10ms'")
        assert who == "sweep" or holding["sweep"].wait(60)
        with connection.execute_wrapper(pause):
            return api.request(path, body)

    alone = {"plan": {"run_spec": task(name="grid-1")}}
    sweep, run = at_once(
        [
            lambda: send("sweep", SUBMIT, grid(3), pausing_at='.* FROM "core_project" .* FOR NO KEY UPDATE'),
            lambda: send("run", "runs/apply", alone, pausing_at='INSERT INTO "runs_run"'),
        ]
    )

    assert {sweep.status, run.status} == {200, 400}
    refusal, runs = (run, 3) if sweep.status == 200 else (sweep, 1)
    assert "'grid-1'" in refusal.message
    assert (refusal.code, Run.objects.count()) == ("resource_exists", runs)
