"""Setting allowances, through the API and the admin."""

from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from dstackd.core.models import Allowance, User
from dstackd.core.nudges import Task
from dstackd.operations.tasks import prune_history
from tests.support.browser import Console, list_url, text_of


def events(api):
    return [message for message in api.events() if message.startswith("Allowance")]


def test_only_the_given_fields_change_and_each_change_is_one_event(api, api_as):
    api_as("ann", "user")
    first = {"username": "ann", "max_gpus": {" H100": 8, "Any": 16, "tpu-v5p-8": 0}, "max_priority": 10}
    api.post("allowances/set", first)
    api.post("allowances/set", first)
    reply = api.post("allowances/set", {"username": "ann", "weight": 2.5, "max_priority": None})

    assert api.post("allowances/list") == [reply]
    assert reply["max_gpus"] == {"any": 16, "h100": 8, "v5p-8": 0}
    assert (reply["weight"], reply["max_priority"], reply["money_left"]) == (2.5, None, None)
    api.post("allowances/delete", {"username": "ann"})
    assert api.post("allowances/list") == []
    assert [event.removeprefix("Allowance of user ann in project main ") for event in events(api)] == [
        "created: max_gpus none -> {any: 16, h100: 8, v5p-8: 0}, max_priority none -> 10",
        "changed: weight 1 -> 2.5, max_priority 10 -> none",
        "deleted",
    ]
    assert "'ann' has no allowance" in api.refused("allowances/delete", {"username": "ann"}).message


def test_a_change_wakes_the_scheduler(api, project, monkeypatch, django_capture_on_commit_callbacks):
    sent = []
    monkeypatch.setattr("dstackd.core.changes.send_nudges", lambda nudges, _: sent.extend(nudges))

    with django_capture_on_commit_callbacks(execute=True):
        api.post("allowances/set", {"weight": 2})
        api.post("allowances/delete", {"username": None})

    assert sent == [(Task.PROCESS_DOMAIN, project.id)] * 2


def test_bad_terms_are_refused_by_name(api, api_as):
    api_as("ann", "user")
    api_as("otto")
    invalid = [
        {"weight": 0},
        {"weight": None},
        {"max_instances": -1},
        {"max_active_runs": True},
        {"max_priority": 101},
        {"monthly_budget": -5},
        {"warn_at_percent": 0},
        {"max_gpus": {"H100:80GB": 1}},
        {"max_gpus": {"NVIDIA": 1}},
        {"max_gpus": {"h100": 1, "H100": 2}},
        {"discipline": "fast"},
        {"queue_duration": "soon"},
        {"queue_duration": True},
        {"spent": 0},
    ]
    for terms in invalid:
        assert api.refused("allowances/set", terms, status=422).json["detail"][0]["loc"] == ["body", *terms]
    for terms in ({"may_borrow": True}, {"queue_duration": 60}):
        refusal = api.refused("allowances/set", {"username": "ann", **terms}).message
        assert refusal.startswith(f"'{min(terms)}' can be set only for a whole project")
    assert "not a member" in api.refused("allowances/set", {"username": "otto"}).message
    assert "'nobody' does not exist" in api.refused("allowances/set", {"username": "nobody"}).message
    assert not Allowance.objects.exists()


def test_a_projects_admin_cannot_lift_the_projects_own_limits(api, api_as):
    boss, viewer = api_as("boss", "admin"), api_as("vera", "viewer")
    api.post("allowances/set", {"max_gpus": {"any": 4}})

    refusal = boss.refused("allowances/set", {"max_gpus": {}, "shares_fairly": True}, status=403)
    assert "Only global admins can set 'max_gpus' for" in refusal.message
    boss.refused("allowances/delete", {"username": None}, status=403)
    boss.post("allowances/set", {"shares_fairly": True, "queue_duration": "2h"})
    boss.post("allowances/set", {"username": "vera", "max_gpus": {"any": 1}})

    names = ("username", "max_gpus", "shares_fairly", "queue_duration")
    assert [[row[name] for name in names] for row in viewer.post("allowances/list")] == [
        [None, {"any": 4}, True, 7200],
        ["vera", {"any": 1}, False, None],
    ]


def test_a_queue_duration_lets_runs_wait_until_the_allowance_is_deleted(api, estate):
    estate.add_host()
    estate.start(api.submit())
    api.post("allowances/set", {"queue_duration": "1h"})
    patient = api.submit()
    api.post("allowances/delete", {"username": None})
    hasty = api.submit()

    estate.skip(minutes=30)

    assert [api.get(run)["status"] for run in (patient, hasty)] == ["submitted", "failed"]


def test_a_deleted_users_allowance_binds_their_runs_and_goes_after_the_last(api, api_as, estate):
    estate.add_host(blocks=2)
    ann = api_as("ann", "user")
    for name in (None, "admin", "ann"):
        api.post("allowances/set", {"username": name, "max_active_runs": 1 if name else 9})
    first, second = (ann.submit(retry=True) for _ in range(2))
    api.post("/api/users/delete", {"users": ["ann"]})

    prune_history.run()
    estate.settle()
    assert "quota of user ann" in api.get(second)["status_message"]
    for run in (first, second):
        estate.end(run)
    prune_history.run()
    assert set(Allowance.objects.values_list("user__name", flat=True)) == {None, "admin"}


def test_the_list_takes_as_many_queries_for_many_as_for_one(api, api_as):
    def queries_with(*names):
        for name in names:
            api_as(name, "user")
            api.post("allowances/set", {"username": name, "monthly_budget": 1})
        with CaptureQueriesContext(connection) as queries:
            api.post("allowances/list")
        return len(queries)

    assert queries_with("ann") == queries_with("bob", "cyd")


@pytest.fixture
def boss(api_as):
    api_as("boss", "admin")
    return Console(User.objects.get(name="boss"))


def test_the_admin_adds_edits_and_deletes_a_users_allowance(api, boss, project):
    usual = {"weight": 1, "warn_at_percent": 80}

    def add(**fields):
        form = {"project": project.id, "user": "boss", "discipline": "backfill", **usual, **fields}
        return text_of(boss.post(f"{list_url(Allowance)}add/", form, follow=True))

    assert "'H100' is not a name and a count" in add(max_gpus="H100")
    assert "weight: Input should be greater than 0" in add(weight=0)
    assert "Only global admins can set 'max_instances'" in add(user="", max_instances=3)
    assert "$0.00 of $1,500.00" in add(max_gpus="H100: 8, any:16", monthly_budget=1500)
    assert "exists. Edit it there" in add()

    row = Allowance.objects.get()
    form = text_of(boss.act("edit", row))
    assert 'value="any: 16, h100: 8"' in form
    assert "may_borrow" not in form
    boss.act("edit", row, **usual, max_gpus="any: 16, h100: 8", stops_at_budget="on")
    assert events(api)[-1].endswith("changed: monthly_budget 1500 -> none, stops_at_budget false -> true")
    boss.act("delete", row)
    assert not Allowance.objects.exists()


def test_the_admin_offers_a_projects_admin_only_the_queues_terms_of_the_project(api, boss, project):
    api.post("allowances/set", {"max_instances": 3})
    row = Allowance.objects.get()

    assert "max_instances" not in text_of(boss.act("edit", row))
    boss.act("edit", row, queue_duration="90m", max_instances=99)
    assert "Only global admins can delete" in text_of(boss.act("delete", row))

    project.refresh_from_db()
    assert (project.queue_duration, Allowance.objects.get().max_instances) == (timedelta(minutes=90), 3)
    assert "1 h 30 min" in boss.read(row)
    assert "the whole project" in text_of(boss.get(list_url(Allowance)))
