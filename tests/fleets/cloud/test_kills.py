"""Wherever a worker dies or an answer is lost, there is exactly what was ordered, or nothing."""

from contextlib import suppress
from itertools import count

import pytest
from django.db import connection

from fleets.cloud.machines import reconcile_machine
from tests.fleets.cloud.orders import fresh, launch_one, outlast_read_lag, submit, submit_to_group
from tests.standins.clouds.base import AFTERTHOUGHTS
from tests.support.clouds import HAS, STAND_INS, has

pytestmark = pytest.mark.parametrize(
    ("cloud", "size"),
    [*((kind, 1) for kind in STAND_INS), *((kind, 2) for kind in HAS["compute_groups"].split())],
    indirect=["cloud"],
)


class Killed(BaseException):
    pass


class Killer:
    """Dies at the nth moment that matters: just after a commit, or just after a call to the cloud."""

    def __init__(self, cloud, moment):
        self.cloud, self.left, self.calls = cloud, moment, len(cloud.calls)

    def __call__(self, execute, sql, *arguments):
        if self.calls != len(self.cloud.calls):
            self.calls = len(self.cloud.calls)
            self._count()
        result = execute(sql, *arguments)
        if sql.startswith("RELEASE SAVEPOINT"):
            self._count()
        return result

    def _count(self):
        self.left -= 1
        if self.left == 0:
            raise Killed


class Order:
    """A fleet's one host, a run's container, or a run's compute group."""

    def __init__(self, sky, size, number):
        self.sky, self.name, self.run = sky, f"pool-{number}", None
        if size > 1:
            self.run, self.instances = submit_to_group(sky)
        elif has(sky.cloud, "containers"):
            self.run, self.instances = submit(sky)
        else:
            self.instances = [launch_one(sky, self.name)]

    def cancel(self):
        if self.run:
            self.sky.api.stop(self.run)
            self.sky.settle()
        else:
            self.sky.api.post("fleets/delete", {"names": [self.name]})

    def dies(self, moment):
        """The worker takes two passes over each instance: one that launches, and one that looks."""
        killer = Killer(self.sky.cloud, moment)
        with suppress(Killed):
            for instance in self.instances * 2:
                with connection.execute_wrapper(killer):
                    reconcile_machine(instance.id, now=self.sky.now)
                self.sky.skip_quietly(seconds=1)
        assert len(self.sky.cloud.machines()) in (0, len(self.instances))
        return killer.left <= 0

    def is_served(self):
        rows, vms = map(fresh, self.instances), sorted(self.sky.cloud.machines(), key=lambda vm: vm.rank)
        return [(it.status, it.hostname) for it in rows] == [("provisioning", vm.address) for vm in vms]

    def is_over(self):
        cloud = self.sky.cloud
        statuses = {fresh(instance).status for instance in self.instances}
        return (statuses, cloud.machines(), list(cloud.leftovers())) == ({"terminated"}, [], [])


def test_a_worker_killed_at_any_step_leaves_exactly_one_machine_and_then_none(sky, cloud, size):
    for moment in count(1):
        order = Order(sky, size, moment)
        cloud.fail("launch", "fatal")  # So that its way leads through a second zone or offer.
        died_launching = order.dies(moment)
        outlast_read_lag(sky)
        assert order.is_served(), moment

        order.cancel()
        died_terminating = order.dies(moment)
        sky.work(seconds=10)
        assert (order.is_over(), len(cloud.vms)) == (True, moment * size)
        if not died_launching and not died_terminating:
            break
    assert moment > 8


def test_an_instance_deleted_after_a_kill_at_any_step_leaves_no_machine(sky, cloud, size):
    for moment in count(1):
        order = Order(sky, size, moment)
        died = order.dies(moment)
        order.cancel()
        outlast_read_lag(sky)
        assert order.is_over(), moment
        if not died:
            break
    assert 0 < len(cloud.vms) < moment * size


def test_calls_that_take_effect_and_then_fail_give_one_machine_and_take_it_back(sky, cloud, size):
    for number, how in enumerate(AFTERTHOUGHTS, 1):
        order = Order(sky, size, number)
        for action in ("launch", "terminate"):
            cloud.fail(action, how)
        cloud.hook(
            "after", "launch", lambda how=how: cloud.fail("find", "drop_after", times=how != "refusal_after")
        )
        sky.work(seconds=30)
        assert (order.is_served(), len(cloud.vms)) == (True, number * size)
        order.cancel()
        outlast_read_lag(sky)
        assert order.is_over()
