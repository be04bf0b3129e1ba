import math
from datetime import timedelta
from uuid import uuid4

import pytest
from django.db.models import F, Sum
from django.utils import timezone

from dstackd.core.changes import atomic_changes
from dstackd.core.errors import Forbidden, Refused
from dstackd.core.models import Event, User
from dstackd.usage.ledger import SETTLING_TIME, catch_up
from dstackd.usage.models import Entry
from fleets.instances import add_instances
from fleets.models import Instance, PriceChange
from fleets.prices import set_hourly_price
from runs.models import Job
from tests.support.api import latest
from tests.support.estate import Estate

HOUR = timedelta(hours=1)


def set_price(api, price, *hosts):
    return api.request("instances/set_price", {"ids": [str(host.id) for host in hosts], "price": price})


def prices(api):
    return [row["price"] for row in api.post("fleets/get", {"name": "rack"})["instances"]]


def test_a_price_shows_in_the_fleet_and_in_plans_and_survives_the_hosts_next_report(api, estate):
    priced, _ = (estate.add_host(gpus=4, blocks=4) for _ in range(2))

    assert set_price(api, 8, priced).status == 200
    estate.answer(priced, gpus=4)

    assert prices(api) == [8, 0]
    offers = api.plan(resources={"gpu": 1})["job_plans"][0]["offers"]
    assert [offer["price"] for offer in offers] == [0, 2]
    assert len(api.plan(resources={"gpu": 1}, max_price=1)["job_plans"][0]["offers"]) == 1
    assert Event.objects.get(message="Instance's price changed from $0 to $8 an hour").actor.name == "admin"


def test_a_host_can_be_priced_before_it_is_reached(api, estate):
    with atomic_changes() as changes:
        (pending,) = add_instances(changes, estate.add_host().fleet, [{"hostname": "new.test"}])

    set_price(api, 2.5, pending)
    set_price(api, 2.5, pending)
    estate.answer(pending)

    assert (prices(api), PriceChange.objects.count()) == ([0, 2.5], 1)


def test_a_change_leaves_the_past_as_it_was_for_runs_and_the_ledger_alike(api, estate):
    host = estate.add_host(gpus=4, blocks=4)
    set_price(api, 8, host)
    ended, running = (api.submit(resources={"gpu": 1}) for _ in range(2))
    estate.start(running)
    estate.end(ended)
    for model, field in ((Instance, "created_at"), (PriceChange, "since"), (Job, "placed_at")):
        model.objects.update(**{field: F(field) - 3 * HOUR})
    Job.objects.update(finished_at=F("finished_at") - 2 * HOUR)

    set_price(api, 40, host)

    changed_at = PriceChange.objects.latest("id").since
    job = Job.objects.get(run_id=running["id"])
    so_far = 2 * job.held_hours(changed_at)
    assert [job.total_cost(changed_at + hours * HOUR) for hours in (0, 1)] == pytest.approx(
        [so_far, so_far + 10]
    )
    assert [latest(api.get(run))["job_provisioning_data"]["price"] for run in (ended, running)] == [2, 10]
    catch_up(now=changed_at + HOUR + SETTLING_TIME)
    cost_of_runs = sum(each.total_cost(changed_at + HOUR) for each in Job.objects.all())
    assert Entry.objects.filter(kind="job").aggregate(cost=Sum("cost"))["cost"] == pytest.approx(cost_of_runs)


def test_only_the_projects_admins_set_prices(api_as, estate, project):
    host = estate.add_host()

    assert set_price(api_as("manager", "manager"), 1, host).status == 403
    with pytest.raises(Forbidden):
        set_hourly_price(project, [host.id], 1, actor=User.objects.get(name="manager"))
    assert set_price(api_as("owner", "admin"), 1, host).status == 200


def test_bad_prices_and_hosts_are_refused_and_change_nothing(api, admin, estate, other_project):
    host, rented, gone = (estate.add_host() for _ in range(3))
    Instance.objects.filter(id=rented.id).update(requisition={})
    Instance.objects.filter(id=gone.id).update(status="terminated", finished_at=timezone.now())

    for price in (-1, 1e9, "3", None, True):
        assert set_price(api, price, host).status == 422
    for price in (-1, math.nan, math.inf):
        with pytest.raises(Refused, match="Give 0 to 100,000 dollars"):
            set_hourly_price(estate.project, [host.id], price, actor=admin)
    assert "'rack-1' is set by its cloud" in set_price(api, 1, host, rented).message
    for stranger in (gone, Estate(other_project).add_host(), Instance(id=uuid4())):
        assert f"'{stranger.id}' does not exist" in set_price(api, 1, host, stranger).message

    assert not PriceChange.objects.exists()
