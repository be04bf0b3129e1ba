from datetime import timedelta

import pytest
from django.contrib.sessions.models import Session
from django.utils import timezone

from dstackd.core.models import Event
from dstackd.operations import retention
from dstackd.operations.tasks import prune_history
from fleets.models import OutputChunk
from runs.models import Run, Upload
from runs.uploads import prune_uploads
from tests.support.code import archive, upload

LONG_AGO = timezone.now() - timedelta(days=40)


@pytest.fixture
def runs(api, estate, monkeypatch):
    """All began long ago. Three ended then, one has just ended, and one has failed once and runs again."""
    monkeypatch.setattr(retention, "BATCH_SIZE", 2)
    estate.add_host()
    runs = {}
    for name in ("old", "older", "oldest", "recent", "live"):
        run = runs[name] = api.submit(name=name, retry=name == "live")
        estate.start(run)
        estate.print(run, b"one\n")
        estate.print(run, b"two\n")
        estate.end(run, exit_status=int(name == "live"))
    Run.objects.filter(name__startswith="old").update(finished_at=LONG_AGO)
    Run.objects.get(name="live").jobs.update(finished_at=LONG_AGO)
    Event.objects.update(recorded_at=LONG_AGO)
    return runs


def test_history_is_kept_for_ever_unless_told_otherwise(runs):
    before = Event.objects.count(), OutputChunk.objects.count()
    prune_history.run()
    assert (Event.objects.count(), OutputChunk.objects.count()) == before


def test_an_old_runs_log_gives_way_to_a_note(api, runs, settings):
    settings.LOGS_KEPT_FOR = timedelta(days=30)
    now = timezone.now()
    retention.prune_logs(now=now)
    retention.prune_logs(now=now + timedelta(days=1))

    note = (
        f"This log was deleted on {now:%Y-%m-%d}. "
        "The server keeps logs for 30 days after a run ends (DSTACKD_LOGS_KEEP_DAYS).\n"
    ).encode()
    expected = dict.fromkeys(runs, note) | dict.fromkeys(["recent", "live"], b"one\ntwo\n")
    assert {name: api.logs(run, submission=0) for name, run in runs.items()} == expected


def test_old_events_go_but_for_those_of_a_live_or_recent_run(api, runs, settings):
    settings.EVENTS_KEPT_FOR = timedelta(days=30)
    before = {name: api.events(within_runs=[run["id"]]) for name, run in runs.items()}
    api.post("secrets/create_or_update", {"name": "new", "value": "x"})

    prune_history.run()

    after = {name: api.events(within_runs=[run["id"]]) for name, run in runs.items()}
    assert all(before.values())
    assert after == before | {"old": [], "older": [], "oldest": []}
    assert Event.objects.count() == len(before["recent"]) + len(before["live"]) + 1


def test_expired_sessions_go(db):
    for key, expiry in (("old", LONG_AGO), ("new", timezone.now() + timedelta(days=1))):
        Session.objects.create(session_key=key, expire_date=expiry)
    prune_history.run()
    assert Session.objects.get().session_key == "new"


def test_code_is_kept_as_long_as_the_setting_says(api, settings):
    settings.CODE_KEPT_FOR = timedelta(days=5)
    upload(api, archive({"a": b"a"}))
    for days, count in ((4, 1), (6, 0)):
        prune_uploads(now=timezone.now() + timedelta(days=days))
        assert Upload.objects.count() == count
