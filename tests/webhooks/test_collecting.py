import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection, transaction
from django.db.models import F

from dstackd.core.changes import atomic_changes
from dstackd.core.models import Event, EventTarget
from dstackd.webhooks import collecting
from dstackd.webhooks.models import Bookmark, Delivery, Webhook
from dstackd.webhooks.tasks import process_webhooks
from tests.webhooks.messages import record


def test_a_failed_run_is_one_setting_and_its_facts_are_fields(hooks, api, estate):
    estate.add_host(blocks=2)
    hooks.add(kinds=["Run"], statuses=["FAILED"])
    hooks.add("jobs", kinds=["job"], statuses=["submitted", "failed"])
    good, bad = api.submit(name="good"), api.submit(name="bad")
    estate.end(good)
    estate.end(bad, exit_status=3)
    hooks.sweep()
    (payload,) = hooks.received()
    event = api.post("/api/events/list", {"target_runs": [bad["id"]]})[0]
    assert payload["type"] == "run.failed"
    assert payload["data"] == {
        "id": event["id"],
        "message": event["message"],
        "project_name": "main",
        "actor": None,
        "targets": [
            {"type": "run", "id": bad["id"], "name": "bad", "parent_id": None, "project_name": "main"}
        ],
        "status": "failed",
        "previous_status": "terminating",
        "user": "admin",
        "termination_reason": "job_failed",
        "exit_status": None,
    }
    jobs = [(it["type"], it["data"]["exit_status"]) for it in hooks.received("jobs")]
    assert jobs == [("job.submitted", None), ("job.submitted", None), ("job.failed", 3)]


def test_a_webhook_gets_only_its_projects_events_while_it_is_active(hooks, api, admin, project):
    hooks.add("all", route="/api/webhooks/create")
    record(project, "before")
    hooks.add()
    api.post("/api/projects/create", {"project_name": "other"})
    record(admin, "of a user")
    hooks.sweep()
    api.post("webhooks/update", {"name": "hook", "is_active": False})
    record(project, "while off")
    api.post("webhooks/update", {"name": "hook", "is_active": True})
    hooks.sweep()
    assert hooks.messages() == ["Webhook 'hook' created", "Webhook 'hook' updated"]
    assert {"before", "Project created", "of a user", "while off"} < set(hooks.messages("all"))


@pytest.mark.django_db(transaction=True)
def test_an_event_that_commits_after_a_later_one_is_not_missed(hooks, project):
    hooks.add()
    written, may_commit = threading.Event(), threading.Event()

    def dawdle():
        with transaction.atomic():
            record(project, "slow 1", "slow 2")
            written.set()
            assert may_commit.wait(60)
        connection.close()

    with ThreadPoolExecutor() as pool:
        slow = pool.submit(dawdle)
        assert written.wait(60)
        record(project, "quick")
        hooks.sweep()
        hooks.sweep()
        may_commit.set()
        slow.result()
    hooks.sweep(days=2)  # As if the server had been down.
    assert hooks.messages()[1:] == ["quick", "slow 1", "slow 2"]
    assert Bookmark.objects.get().gaps == []


def test_the_gap_of_a_rollback_is_forgotten_in_time(hooks, project):
    hooks.add()
    with transaction.atomic():
        record(project, "undone")
        transaction.set_rollback(True)
    record(project, "kept")
    hooks.sweep()
    assert Bookmark.objects.get().gaps
    hooks.sweep(hours=2)
    assert (Bookmark.objects.get().gaps, hooks.messages()[1:]) == ([], ["kept"])


def test_a_copy_of_the_database_that_reuses_ids_loses_no_event(hooks, project):
    hooks.add()
    hooks.sweep()
    Event.objects.all().delete()
    Bookmark.objects.update(last_id=F("last_id") + 1000)
    Webhook.objects.update(starts_after=F("starts_after") + 1000)
    hooks.sweep()
    record(project, "after the move")
    hooks.sweep()
    assert hooks.messages()[1:] == ["after the move"]


def test_pruning_the_last_events_repeats_no_older_one(hooks, project):
    record(project, "old, but kept")
    hooks.add()
    hooks.sweep()
    EventTarget.objects.latest("id").event.delete()
    hooks.sweep(days=1)
    assert hooks.messages() == ["Webhook 'hook' created"]


def test_an_event_across_two_batches_is_sent_once_and_a_full_backlog_drops_its_oldest(
    hooks, api, admin, project, monkeypatch
):
    monkeypatch.setattr(collecting, "BATCH_SIZE", 2)
    monkeypatch.setattr(collecting, "MAX_BACKLOG", 3)
    hooks.add()
    with atomic_changes() as changes:
        for message in "abcd":
            changes.record(message, project, admin)
    hooks.sweep()
    assert hooks.messages() == ["b", "c", "d"]
    assert api.post("webhooks/list")[0]["dropped"] == 2


def test_with_no_webhook_a_sweep_is_one_query_and_an_event_only_its_own_rows(
    project, django_assert_num_queries
):
    with django_assert_num_queries(4):  # A savepoint, the event, its target and the release.
        record(project, "unheard")
    with django_assert_num_queries(1):
        process_webhooks.run()


def test_many_events_take_as_few_queries_as_one(hooks, api, django_assert_max_num_queries):
    hooks.add()
    hooks.sweep()
    for _ in range(10):
        api.submit()
    with django_assert_max_num_queries(14):
        collecting.collect_events(hooks.now)
    assert Delivery.objects.filter(status="pending").count() == 20
