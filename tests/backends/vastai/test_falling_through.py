from backends.stock import load_stalls
from backends.surveys import reconcile_stock
from tests.fleets.cloud.orders import ending_of, fresh, submit


def test_a_job_gets_past_a_taken_offer_and_a_lost_bid_and_leaves_nothing_of_them(sky, cloud):
    cloud.honours_cancel_unavail = False
    _, (instance,) = submit(sky, spot_policy="spot", resources={"gpu": 1, "disk": "200GB"})
    cloud.market.asks[101]["rentable"] = False
    cloud.market.asks[201]["min_bid"] += 0.01

    sky.work(seconds=10)

    tries = [(it.offer.instance_type, it.failure_kind) for it in instance.launches.order_by("created_at")]
    assert tries == [("101", "no_capacity"), ("201", "no_capacity"), ("102", "")]
    assert [(vm.instance_type, vm.state) for vm in cloud.vms] == [("201", "gone"), ("102", "running")]
    assert (fresh(instance).status, fresh(instance).offer.price) == ("provisioning", 0.25)


def test_a_launch_that_finds_the_account_empty_is_its_last_and_marks_the_offers(
    sky, cloud, django_capture_on_commit_callbacks
):
    run, _ = submit(sky)
    cloud.credit = 0

    with django_capture_on_commit_callbacks(execute=True):
        sky.work(seconds=10)
    reconcile_stock(sky.account.id, now=sky.now)

    assert ("lacks credit" in ending_of(sky, run)[1], cloud.count("launch")) == (True, 1)
    (stall,) = load_stalls(sky.project.id)
    assert {it.availability for it in stall.shelf.listings} == {"no_balance"}
