"""A provider that throttles or hangs, and an idle time that runs out in the middle of a pass."""

import pytest
from django.db import connection

from backends.models import Stock
from backends.surveys import reconcile_stock
from dstackd.core.changes import Conflict
from fleets.fleet_reconciler import reconcile_fleet
from runs import scheduler
from runs.reconciler import reconcile_run
from tests.support.passes import schedule_project


def test_a_throttled_backend_keeps_its_offers_in_the_plan_and_is_named(sky, api, cloud):
    sky.apply()
    (before,) = api.plan()["job_plans"]
    cloud.fail("any", "throttled", times=1000)
    Stock.objects.update(due_at=sky.now)
    reconcile_stock(sky.account.id, now=sky.now)

    (plan,) = api.plan()["job_plans"]
    assert plan["offers"] == before["offers"] != []
    assert ["throttled" in problem for problem in plan["backend_problems"]] == [True]


def test_a_job_goes_elsewhere_if_its_instance_is_retired_as_it_is_being_placed(sky, api, monkeypatch):
    sky.apply(nodes={"min": 0, "target": 1}, idle_duration="10m")
    sky.boot()
    (idle,) = sky.instances()
    sky.skip(minutes=11)
    run, decide = api.submit(), scheduler.decide_round

    def overtaken(*arguments):
        reconcile_fleet(idle.fleet_id, now=sky.now)
        return decide(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(scheduler, "decide_round", overtaken)
        with pytest.raises(Conflict):
            schedule_project(sky.project.id, now=sky.now)
    sky.work(seconds=10)
    sky.boot()

    retired, launched = sky.instances()
    assert (retired.status, sky.allocation(run).instance_id) == ("terminated", launched.id)


@pytest.mark.django_db(transaction=True)
def test_stop_and_abort_take_effect_while_a_call_to_terminate_hangs(sky, api, cloud):
    sky.apply(idle_duration=0)
    ending, other = api.submit(), api.submit()
    sky.boot()
    sky.start(other)
    sky.end(ending)
    desires = []

    def meanwhile():
        """In the cloud's thread, which answers only afterwards. A row that the caller held would stop it."""
        try:
            connection.cursor().execute("SET lock_timeout = '5s'")
            api.post("fleets/delete_instances", {"name": "pool", "instance_nums": [leaving.number]})
            for abort in (False, True):
                api.stop(other, abort=abort)
                reconcile_run(other["id"], now=sky.now)
                desires.append(sky.allocation(other).desired)
        finally:
            connection.close()

    leaving = sky.allocation(ending).instance
    cloud.hook("before", "terminate", meanwhile)
    sky.work(seconds=10)

    assert desires == ["stop", "kill"]
    assert [vm.address for vm in cloud.machines()] == [sky.allocation(other).instance.hostname]
