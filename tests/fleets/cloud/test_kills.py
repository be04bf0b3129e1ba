"""Wherever a worker dies or an answer is lost, there is exactly what was ordered, or nothing."""

from contextlib import suppress
from itertools import count
from uuid import uuid4

import pytest
from django.db import connection

from backends.pacing import RateLimit
from dstackd.core.changes import atomic_changes
from fleets.cloud.machines import due_machine_ids, reconcile_machine
from fleets.decisions.terminations import Termination
from fleets.instances import add_instances, begin_termination
from fleets.models import Instance
from tests.fleets.cloud.orders import submit, submit_to_group
from tests.standins.clouds.base import AFTERTHOUGHTS
from tests.support.clouds import HAS, STAND_INS

GROUPS = [(kind, 2) for kind in HAS["compute_groups"].split()]
PAUSES = (11, 11, 360, 11, 11)  # In seconds. The long one outlasts any lag of a provider's lists.


def on(*cases):
    return pytest.mark.parametrize(("cloud", "size"), cases, indirect=["cloud"])


on_each_backend_and_a_group = on(*((kind, 1) for kind in STAND_INS), *GROUPS)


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
    """The instances of one replica, again and again. Only their own loop runs, which keeps it cheap."""

    def __init__(self, sky, size):
        self.sky, self.cloud = sky, sky.cloud
        _, self.models = submit_to_group(sky) if size > 1 else submit(sky)
        self.rows = Instance.objects.filter(id__in=[it.id for it in self.models])
        self.cancel()
        self.settle(self.is_over)

    def place(self):
        names, hold_id = ("requisition", "offer_data", "encrypted_rental", "hold_rank"), uuid4()
        fresh = {"hold_id": hold_id, "machine_due_at": self.sky.now, "requested_blocks": 1}
        with atomic_changes() as changes:
            copies = [{name: getattr(it, name) for name in names} | fresh for it in self.models]
            add_instances(changes, self.models[0].fleet, copies)
        self.rows = Instance.objects.filter(hold_id=hold_id)

    def cancel(self):
        with atomic_changes() as changes:
            for instance in self.rows.locked():
                begin_termination(changes, instance, Termination.BY_USER, now=self.sky.now)

    def dies(self, moment, goal):
        killer = Killer(self.cloud, moment)
        with suppress(Killed), connection.execute_wrapper(killer):
            self.settle(goal)
        assert len(self.cloud.machines()) in (0, len(self.models))
        return killer.left <= 0

    def settle(self, goal):
        for seconds in PAUSES:
            self.sky.skip_quietly(seconds=seconds)
            for instance_id in due_machine_ids(self.sky.now):
                reconcile_machine(instance_id, now=self.sky.now)
            if goal():
                return
        raise AssertionError(list(self.rows.values_list("status", "status_message", "launches__failure")))

    def is_served(self):
        served = [
            ("provisioning", vm.address) for vm in sorted(self.cloud.machines(), key=lambda vm: vm.rank)
        ]
        return list(self.rows.order_by("hold_rank").values_list("status", "hostname")) == served

    def is_over(self):
        is_over = not self.rows.existing().exists()
        assert not is_over or [*self.cloud.machines(), *self.cloud.leftovers()] == []
        return is_over


@pytest.fixture
def order(sky, size, monkeypatch):
    # The pace is kept by the real clock, which these tests outrun.
    monkeypatch.setattr(RateLimit, "wait_for_turn", lambda *_, **__: None)
    return Order(sky, size)


@on_each_backend_and_a_group
def test_a_worker_killed_at_any_step_leaves_exactly_one_machine_and_then_none(order, cloud, size):
    for moment in count(1):
        order.place()
        cloud.mend()
        # On one backend with a key and one without, its way leads through a second zone or offer.
        cloud.fail("launch", "fatal", times=cloud.TYPE in ("aws", "vastai"))
        died_launching = order.dies(moment, order.is_served)
        order.settle(order.is_served)

        order.cancel()
        died_terminating = order.dies(moment, order.is_over)
        order.settle(order.is_over)
        assert len(cloud.vms) == moment * size
        if not died_launching and not died_terminating:
            break
    assert moment > 5


@on(("aws", 1), ("vastai", 1), *GROUPS)
def test_an_instance_deleted_after_a_kill_at_any_step_leaves_no_machine(order, cloud, size):
    for moment in count(1):
        order.place()
        died = order.dies(moment, order.is_served)
        order.cancel()
        order.settle(order.is_over)
        if not died:
            break
    assert 0 < len(cloud.vms) < moment * size


@on_each_backend_and_a_group
def test_calls_that_take_effect_and_then_fail_give_one_machine_and_take_it_back(order, cloud, size):
    for number, how in enumerate(AFTERTHOUGHTS, 1):
        order.place()
        for action in ("launch", "terminate"):
            cloud.fail(action, how)
        if how != "refusal_after":
            cloud.hook("after", "launch", lambda: cloud.fail("find", "drop_after"))
        order.settle(order.is_served)
        order.cancel()
        order.settle(order.is_over)
        assert len(cloud.vms) == number * size
