import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection

from dstackd.core.models import Event
from runs.models import Job, Run
from tests.support.api import latest, task


def apply(plan, **changes):
    return {"plan": {"run_spec": plan["run_spec"], "current_resource": plan["current_resource"]}, **changes}


def test_a_plan_changes_nothing_and_shows_idle_offers_before_busy_and_cheap_before_dear(api, estate):
    estate.add_host(price=1)
    api.submit()
    estate.settle()
    estate.add_host(price=8, blocks=2)
    estate.add_host(price=3)
    events = Event.objects.count()

    plan = api.post("runs/get_plan", {"run_spec": task(), "max_offers": 3})["job_plans"][0]

    assert [(offer["availability"], offer["price"]) for offer in plan["offers"]] == [
        ("idle", 3),
        ("idle", 4),
        ("busy", 1),
    ]
    assert (Run.objects.count(), Event.objects.count()) == (1, events)
    short = api.post("runs/get_plan", {"run_spec": task(), "max_offers": 1})["job_plans"][0]
    assert (len(short["offers"]), short["total_offers"], short["max_price"]) == (1, 3, 4)


def test_a_plan_says_why_it_has_no_offers(api, estate):
    estate.add_host("local")
    plan = api.plan(image="ubuntu")["job_plans"][0]
    assert plan["offers"] == []
    assert "`image`" in plan["no_offers_reason"]


def test_a_run_sent_straight_to_the_api_gets_the_servers_defaults(api, admin):
    run = api.submit()

    spec, job = run["run_spec"], run["jobs"][0]["job_spec"]
    assert re.fullmatch(r"[a-z]+-[a-z]+-1", spec["run_name"])
    assert (spec["repo_id"], spec["repo_data"]) == ("none", {"repo_type": "virtual"})
    assert (spec["configuration"]["priority"], spec["ssh_key_pub"]) == (0, admin.ssh_public_key)
    assert (job["stop_duration"], job["max_duration"], job["retry"]) == (300, None, None)


def test_the_configuration_overrides_the_profile(api):
    spec = task(stop_duration="off") | {"profile": {"stop_duration": "1m", "max_duration": "2h"}}
    job = api.post("runs/get_plan", {"run_spec": spec})["job_plans"][0]["job_spec"]
    assert (job["stop_duration"], job["max_duration"]) == (None, 7200)


def test_a_spec_survives_the_round_trip(api):
    run = api.submit(name="train", env=["A=1"], resources={"gpu": "24GB..:2"}, retry=True)
    plan = api.post("runs/get_plan", {"run_spec": run["run_spec"]})
    assert plan["action"] == "update"
    assert plan["effective_run_spec"] == plan["current_resource"]["run_spec"] == run["run_spec"]


def test_priority_changes_in_place_and_the_job_runs_on(api, estate):
    estate.add_host()
    run = api.submit(name="train")
    estate.start(run)

    api.post("runs/apply", apply(api.plan(name="train", priority=7)))
    estate.settle()

    updated = api.get(run)
    assert (updated["deployment_num"], updated["run_spec"]["configuration"]["priority"]) == (1, 7)
    assert (latest(updated)["id"], latest(updated)["status"]) == (latest(run)["id"], "running")
    assert latest(updated)["deployment_num"] == 1


def test_another_change_to_an_active_run_is_refused_by_field(api):
    api.submit(name="train")
    plan = api.plan("other", name="train", env={"A": "1"})
    assert plan["action"] == "create"
    assert "'env', 'commands' cannot change" in api.refused("runs/apply", apply(plan, force=True)).message


def test_an_update_from_a_stale_plan_needs_force(api):
    blind = api.plan(name="train", priority=1)
    api.submit(name="train")
    stale = api.plan(name="train", priority=2)
    api.post("runs/apply", apply(api.plan(name="train", priority=3)))

    assert api.refused("runs/apply", apply(blind)).code == "resource_exists"
    assert api.refused("runs/apply", apply(stale)).code == "resource_exists"
    assert api.post("runs/apply", apply(stale, force=True))["deployment_num"] == 2


def test_reusing_a_finished_runs_name_keeps_the_old_run_by_id(api, estate):
    old = api.submit(name="train")
    estate.settle()

    new = api.submit(name="train")

    assert api.post("runs/get", {"run_name": "train"})["id"] == new["id"] != old["id"]
    assert api.get(old)["deleted"] is True


@pytest.mark.django_db(transaction=True)
def test_of_concurrent_submits_under_one_name_one_wins(api):
    def submit(_):
        try:
            return api.request("runs/apply", {"plan": {"run_spec": task(name="train")}}).status
        finally:
            connection.close()

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(submit, range(8))) == [200] + [400] * 7
    assert (Run.objects.count(), Job.objects.count()) == (1, 1)


REFUSED = {
    "a bad name": (task(name="Train_1"), "cannot be the name of a run"),
    "a name with a line break": (task(name="train\n"), "cannot be the name of a run"),
    "a mount on the root": (task(volumes=["/data:/"]), "cannot mount anything at '/'"),
    "a repo id alone": (task() | {"repo_id": "none"}, "go together"),
    "repo data alone": (task() | {"repo_data": {"repo_type": "virtual"}}, "go together"),
    "an unknown repo": (
        task() | {"repo_id": "x", "repo_data": {"repo_type": "virtual"}},
        "Repo 'x' does not",
    ),
    "files that were not uploaded": (task(files=["data"]), "`files` were not uploaded"),
    "`repos` without a repo": (task(repos=["."]), "comes with no repo"),
    "a relative working folder": (task(working_dir="src"), "`working_dir` must start"),
    "an unresolved variable": (task(env=["TOKEN"]), "no value for TOKEN"),
    "a missing secret": (task(env={"A": "${{ secrets.hub }}"}), "Secret 'hub' does not exist"),
    "an unknown reference": (task(env={"A": "${{ run.id }}"}), "but not to `run.id`"),
    "a secret in a command": (task("echo ${{ secrets.hub }}"), "Give it to a variable in `env`"),
    "a broken entrypoint": (task(entrypoint="sh '"), "`entrypoint` cannot be split"),
    "a huge script": (task("x" * 200_000), "`commands` are over the limit"),
    "a huge variable": (task(env={"A": "x" * 200_000}), "A value in `env` is over the limit"),
    "a huge environment": (task(env={f"V{n}": "x" * 100_000 for n in range(11)}), "KiB in all"),
    "a missing secret in a login": (
        task(image="a", registry_auth={"username": "a", "password": "${{ secrets.hub }}"}),
        "Secret 'hub' does not exist",
    ),
    "a window longer than metrics are kept": (
        task(utilization_policy={"min_gpu_utilization": 10, "time_window": "2h"}),
        "longer than metrics are kept",
    ),
    "a date that never comes": (task(schedule={"cron": "0 0 31 2 *"}), "never comes"),
    "an unknown dstackd tag": (task(tags={"dstackd-x": "1"}), "The tag `dstackd-x` is not supported"),
    "node groups": ({"configuration": {"type": "task", "groups": [{"commands": ["a"]}]}}, "`groups` is not"),
    "a network volume": (task(volumes=["data:/data"]), "Volume 'data' does not exist"),
}


@pytest.mark.parametrize(("spec", "cause"), REFUSED.values(), ids=REFUSED)
def test_what_cannot_run_is_refused_by_name_at_plan_and_apply(api, spec, cause):
    assert cause in api.refused("runs/get_plan", {"run_spec": spec}).message
    assert cause in api.refused("runs/apply", {"plan": {"run_spec": spec}}).message
    assert not Run.objects.exists()


def test_a_negative_duration_is_refused_by_field(api):
    reply = api.refused("runs/apply", {"plan": {"run_spec": task(max_duration=-10)}}, status=422)
    assert reply.json["detail"][0]["loc"][-1] == "max_duration"


def test_delete_is_soft_and_refused_for_all_if_one_is_active(api, estate):
    done = api.submit(name="done")
    estate.settle()
    api.submit(name="active")

    assert "Stop 'active' first" in api.refused("runs/delete", {"runs_names": ["done", "active"]}).message
    assert api.get(done)["deleted"] is False
    api.post("runs/delete", {"runs_names": ["done"]})
    assert api.refused("runs/get", {"run_name": "done"}).code == "resource_not_exists"
    assert api.get(done)["deleted"] is True


def test_a_project_with_an_active_run_cannot_be_deleted(api):
    api.submit(name="train")
    assert "'train'" in api.refused("/api/projects/delete", {"projects_names": ["main"]}).message
