import threading
import weakref
from datetime import timedelta

import pytest
from django.utils import timezone

from backends import actions, asking, inquiries, packing, stock
from backends.admission import check_tags
from backends.models import Stock
from backends.stock import load_stalls
from backends.surveys import due_account_ids, reconcile_stock, survey_account
from backends.tasks import refresh_backend, refresh_backends
from dstackd import celery
from dstackd.core.errors import Refused
from dstackd.core.nudges import Task, accept_nudge
from tests.core.racing import at_once
from tests.core.test_nudges import take_messages
from tests.support.clouds import connect, publish_catalogue


def after(**amounts):
    return timezone.now() + timedelta(**amounts)


def stall_of(account):
    return next(stall for stall in load_stalls(account.project_id) if stall.account_id == account.id)


def ask_about(account, reservation):
    asking.ask_backends(account.project, list, reservation)


def survey(account):
    survey_account(account, now=timezone.now())
    return stall_of(account)


@pytest.fixture
def reprice(cloud, tmp_path):
    def publish(price):
        lines = [line.split(",") for line in cloud.catalogue()]
        publish_catalogue(
            tmp_path / "catalogue", "aws", [",".join([*it[:2], str(price), *it[3:]]) for it in lines]
        )

    return publish


def test_the_sweep_surveys_what_is_due_and_only_news_wakes_the_scheduler(
    account, reprice, django_assert_num_queries, django_capture_on_commit_callbacks
):
    def messages_of(work):
        for queue in ("fast", "slow"):
            take_messages(celery.app, queue)
        accept_nudge(Task.PROCESS_DOMAIN, account.project_id)
        with django_capture_on_commit_callbacks(execute=True):
            work()
        return take_messages(celery.app, "fast") + take_messages(celery.app, "slow")

    shelf = stall_of(account).shelf
    with django_assert_num_queries(5):
        assert messages_of(refresh_backends.run) == []
        refresh_backend.run(str(account.id))
        assert stall_of(account).shelf is shelf
    assert messages_of(lambda: reconcile_stock(account.id, now=after(minutes=6))) == []
    assert stall_of(account).shelf is shelf

    reprice(3)
    Stock.objects.update(due_at=timezone.now())
    assert messages_of(refresh_backends.run) == [("refresh_backend", str(account.id))]
    assert messages_of(lambda: refresh_backend.run(str(account.id))) == [
        ("process_domain", str(account.project_id))
    ]
    assert set(stall_of(account).shelf.prices) == {3}

    old = weakref.ref(stall_of(account).shelf)
    reprice(4)
    survey(account)
    assert old() is None


def test_a_failed_survey_keeps_the_offers_and_refused_credentials_hide_them(api, cloud, account):
    shelf = stall_of(account).shelf

    for how, says in [
        ("throttled", "throttled"),
        ("server_error", "may be old"),
        ("drop_after", "may be old"),
    ]:
        cloud.fail("any", how, times=1000)
        stall = survey(account)
        assert (stall.shelf is shelf, says in stall.trouble) == (True, True), stall.trouble
        cloud.mend()
    assert (due_account_ids(after(seconds=50)), due_account_ids(after(seconds=70))) == ([], [account.id])

    cloud.fail("any", "auth", times=1000)
    stall = survey(account)
    assert (stall.shelf.listings, "credentials were refused" in stall.trouble) == ([], True)

    cloud.mend()
    stall = survey(account)
    assert (stall.shelf.listings, stall.trouble) == (shelf.listings, "")
    assert due_account_ids(after(minutes=4)) == []
    assert [event[:19] for event in api.events()[-2:]] == ["Backend has trouble", "Backend recovered"]


def test_a_region_that_does_not_answer_keeps_its_offers_while_the_others_move_on(cloud, account, reprice):
    before = stall_of(account).shelf.listings
    reprice(7)
    cloud.fail("any", "server_error")

    stall = survey(account)

    [unseen] = [region for region in cloud.REGIONS if f"Its offers in {region} may be old" in stall.trouble]
    assert [it for it in stall.shelf.listings if it.offer.price != 7] == [
        it for it in before if it.offer.region == unseen
    ]
    assert len(stall.shelf.listings) == len(before)
    assert due_account_ids(after(seconds=20)) == [account.id]


def test_a_save_stands_without_a_catalogue_and_a_dropped_region_goes_even_if_the_survey_fails(
    api, cloud, settings, monkeypatch, caplog
):
    source, settings.CATALOGUE_URL = settings.CATALOGUE_URL, "/no/catalogue"
    account = connect(api, cloud)
    assert (
        "not known yet, since the price catalogue cannot be read at /no/catalogue"
        in stall_of(account).trouble
    )
    assert "DSTACKD_CATALOGUE_URL" in stall_of(account).trouble
    assert f"backend aws of project {account.project.name} " in caplog.text
    settings.CATALOGUE_URL = source
    assert survey(account).trouble == ""

    monkeypatch.setattr(actions, "FIRST_SURVEY_TIME_LIMIT", timedelta())
    api.post("backends/update", {"type": "aws", "regions": [cloud.REGIONS[0]]})

    stall = stall_of(account)
    assert "No answer came within 0 s" in stall.trouble
    assert {listing.offer.region for listing in stall.shelf.listings} == {cloud.REGIONS[0]}
    # A survey that was under way, of the configuration as it was, is dropped.
    assert survey(account).shelf is stall.shelf


@pytest.mark.django_db(transaction=True)
def test_threads_share_the_one_shelf_that_is_built(account, monkeypatch):
    def unpack(data):
        readers.append(threading.current_thread())
        return packing.unpack(data)

    readers = []
    monkeypatch.setattr(stock, "unpack", unpack)
    Stock.objects.update(digest="as if another process had stored it")

    shelves = at_once([lambda: stall_of(account).shelf] * 8)

    assert (len(readers), len(set(map(id, shelves)))) == (1, 1)
    assert shelves[0].listings


def test_a_reservation_is_learnt_once_in_a_while_and_surveys_keep_it_up(cloud, account, monkeypatch):
    zone = cloud.zones(cloud.REGIONS[0])[0]
    name = cloud.add_reservation(zone, cloud.GPU, 1)

    ask_about(account, name)
    calls = len(cloud.calls)
    ask_about(account, name)

    assert len(cloud.calls) == calls
    [found] = stall_of(account).reservations[name]
    assert (found.zone, found.instance_type, found.has_room) == (zone, cloud.GPU, True)

    monkeypatch.setattr(inquiries, "MAX_NAMES", 3)
    for typo in "abcde":
        ask_about(account, typo)
    assert Stock.objects.get().inquiries.keys() == {name, "d", "e"}

    monkeypatch.setattr(inquiries, "FRESH_FOR", timedelta())
    cloud.fail("any", "throttled", times=1000)
    ask_about(account, name)
    stall = stall_of(account)
    assert (stall.reservations, f"'{name}' could not be looked up" in stall.trouble) == (
        {name: (found,)},
        True,
    )
    cloud.mend()
    survey_account(account, now=after(days=2))
    assert (Stock.objects.get().inquiries.keys(), stall_of(account).trouble) == ({name}, "")


def test_a_hung_backend_is_named_and_asked_again_in_the_background(cloud, account, hang, monkeypatch):
    name = cloud.add_reservation(cloud.zones(cloud.REGIONS[0])[0], cloud.GPU, 1)
    monkeypatch.setattr(asking, "TIME_LIMIT", timedelta(seconds=0.2))
    release = hang()

    ask_about(account, name)

    assert "No answer came within 0.2 s" in stall_of(account).trouble
    release()
    reconcile_stock(account.id, now=timezone.now())
    stall = stall_of(account)
    assert (list(stall.reservations), stall.trouble) == ([name], "")


def test_tags_are_checked_only_by_the_backends_that_may_get_them(api, account, start_cloud):
    connect(api, start_cloud("gcp"))

    check_tags(account.project_id, {"team": "vision"}, None)
    check_tags(account.project_id, {"Team": "Vision"}, ["aws"])
    for backends in (None, ["aws", "gcp"]):
        with pytest.raises(Refused, match=r"'gcp' cannot take these `tags`.*Team"):
            check_tags(account.project_id, {"Team": "Vision"}, backends)
