from datetime import timedelta

import pytest
from django.db.models import F
from django.utils import timezone

from backends import asking, questions
from backends.models import Stock
from backends.stock import load_stalls
from backends.surveys import reconcile_stock, survey_account
from tests.support.api import latest
from tests.support.clouds import connect, on_clouds

on_vast = on_clouds("vastai")
B200 = {"gpu_name": "B200", "gpu_ram": 183359}


def planned(api, gpu="B200", **fields):
    """The types of its offers, and the backends that it names."""
    (plan,) = api.plan(image="team/trainer:1", resources={"gpu": gpu}, **fields)["job_plans"]
    named = [problem.partition(":")[0] for problem in plan["backend_problems"]]
    return [offer["instance"]["name"] for offer in plan["offers"]], named


def age_surveys():
    Stock.objects.update(surveyed_at=F("surveyed_at") - timedelta(minutes=1))


def test_a_project_without_live_backends_pays_no_query(
    api, project, account, start_cloud, django_assert_num_queries
):
    connect(api, start_cloud("vastai"))
    api.post("backends/delete", {"backends_names": ["vastai"]})
    project.refresh_from_db()

    with django_assert_num_queries(0):
        asking.ask_backends(project, pytest.fail, None)


@on_vast
def test_a_plan_searches_once_in_a_while_and_the_answer_replaces_what_is_gone(sky, api, cloud, monkeypatch):
    sky.apply()
    sampled = planned(api, "RTX4090")
    first, second = (str(cloud.market.add(**B200, score=score)["id"]) for score in (2, 1))

    assert planned(api) == ([first, second], [])
    del cloud.market.asks[int(first)]
    calls = len(cloud.calls)
    assert (planned(api), planned(api, "H100", backends=["aws"])) == (([first, second], []), ([], []))
    assert len(cloud.calls) == calls

    monkeypatch.setattr(questions, "FRESH_FOR", timedelta())
    assert planned(api) == ([second], [])

    def stored():
        return {it.offer.instance_type for it in load_stalls(sky.project.id)[0].shelf.listings}

    del cloud.market.asks[int(second)]  # As if the sample had missed it.
    survey_account(sky.account, now=timezone.now())
    assert stored() >= {second, *sampled[0]}
    survey_account(sky.account, now=timezone.now() + timedelta(hours=1))
    assert second not in stored()

    monkeypatch.setattr(questions, "MAX_QUESTIONS", 2)
    planned(api, "T4")
    assert len(Stock.objects.get().questions) == 2


@on_vast
def test_a_hung_backend_is_named_and_called_once_and_holds_up_no_other(
    sky, api, cloud, start_cloud, hang, monkeypatch
):
    sky.apply()
    connect(api, runpod := start_cloud("runpod"))
    ask = str(cloud.market.add(**B200)["id"])
    age_surveys()
    runpod.sold_out |= {(region, runpod.GPU) for region in runpod.REGIONS}
    monkeypatch.setattr(asking, "TIME_LIMIT", timedelta())
    release, calls = hang(), len(cloud.calls)

    assert planned(api, "H100:8", backends=["vastai"]) == (["103", "203"], ["vastai"])
    monkeypatch.setattr(asking, "TIME_LIMIT", timedelta(minutes=1))
    assert planned(api) == ([], ["vastai"])

    assert len(cloud.calls) == calls
    listings = load_stalls(sky.project.id)[0].shelf.listings
    assert {it.availability for it in listings if it.offer.instance_type == runpod.GPU} == {"not_available"}
    release()
    reconcile_stock(sky.account.id, now=timezone.now())
    assert planned(api) == ([ask], [])


@on_clouds("runpod")
def test_a_failed_survey_of_a_plan_is_named_and_left_to_a_worker(sky, api, cloud):
    sky.apply()
    offers, _ = planned(api, "L4")
    age_surveys()
    cloud.fail("any", "server_error")

    assert planned(api, "L4") == (offers, ["runpod"])
    calls = len(cloud.calls)
    assert (planned(api, "L4"), len(cloud.calls)) == ((offers, ["runpod"]), calls)

    reconcile_stock(sky.account.id, now=timezone.now())
    assert (planned(api, "L4"), bool(offers)) == ((offers, []), True)


@on_clouds("runpod")
def test_plans_do_not_put_off_the_survey_that_renews_the_catalogue(api, account):
    age_surveys()
    before = Stock.objects.get()
    planned(api, "L4")
    after = Stock.objects.get()
    assert (after.surveyed_at > before.surveyed_at, after.due_at) == (True, before.due_at)


@on_vast
@pytest.mark.parametrize("asker", ["plan", "survey"])
def test_whoever_finds_the_account_empty_marks_its_offers_without_a_search(api, account, cloud, asker):
    cloud.credit = cloud.market.rows_left = 0
    if asker == "plan":
        planned(api)
    else:
        survey_account(account, now=timezone.now())

    (stall,) = load_stalls(account.project_id)
    assert {it.availability for it in stall.shelf.listings} == {"no_balance"}
    assert "no credit" in stall.trouble


@on_vast
def test_a_waiting_run_has_the_market_searched_for_it_and_its_fleet(sky, api, cloud):
    sky.apply(resources={"gpu": "B200"})
    api.submit(image="team/trainer:1", retry=True)
    ask = str(cloud.market.add(**B200)["id"])
    calls = len(cloud.calls)

    for minutes in (1, 3):
        assert (len(cloud.calls), sky.instances()) == (calls, [])
        sky.skip(minutes=minutes)
        reconcile_stock(sky.account.id, now=sky.now)
    sky.work()

    assert [vm.instance_type for vm in cloud.machines()] == [ask]


@on_vast
def test_a_run_that_may_not_wait_still_waits_for_its_search(sky, api, cloud):
    sky.apply()
    cloud.fail("any", "server_error")
    run = api.submit(image="team/trainer:1", resources={"gpu": "B200"})
    sky.settle()
    assert latest(api.get(run))["status"] == "submitted"

    reconcile_stock(sky.account.id, now=sky.now)
    sky.settle()
    assert latest(api.get(run))["termination_reason"] == "failed_to_start_due_to_no_capacity"
