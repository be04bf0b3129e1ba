"""Volumes at a stand-in cloud, with the test for a clock, a scheduler and a run loop."""

import json
from contextlib import contextmanager
from datetime import timedelta
from uuid import uuid4

from django.db import connection
from django.test import TestCase
from django.utils import timezone

from backends.calls import backend_of
from dstackd import celery
from dstackd.core.changes import Conflict, atomic_changes
from dstackd.core.encryption import encrypt
from dstackd.core.nudges import accept_nudge
from fleets.link.intent import as_assignments, load_intent
from fleets.models import Allocation, Launch
from fleets.models.volumes import Volume
from fleets.volumes.claims import claim_volumes, load_volumes, release_volumes
from fleets.volumes.reconciler import due_volume_ids, reconcile_volume
from tests.core.test_nudges import take_messages
from tests.support.clouds import connect


class Killed(BaseException):
    pass


class Yard:
    def __init__(self, api, estate, cloud):
        self.api, self.estate, self.cloud = api, estate, cloud
        self.account = connect(api, cloud)
        self.region = cloud.REGIONS[0]
        self._skipped = timedelta()

    @property
    def now(self):
        return timezone.now() + self._skipped

    def configuration(self, name="data", **fields):
        size = {} if "volume_id" in fields else {"size": "10GB"}
        usual = {"type": "volume", "name": name, "backend": self.cloud.TYPE, "region": self.region}
        return {"configuration": usual | size | fields}

    def submit(self, name="data", **fields):
        return self.api.post("volumes/create", self.configuration(name, **fields))

    def create(self, name="data", **fields):
        self.submit(name, **fields)
        self.sweep()
        return self.get(name)

    def get(self, name="data"):
        return self.api.post("volumes/get", {"name": name})

    def names(self):
        return [volume["name"] for volume in self.api.post("volumes/list")]

    def delete(self, name="data"):
        self.api.post("volumes/delete", {"names": [name]})

    def facts(self, name="data"):
        return load_volumes(self.account.project_id, [name])[name]

    def sweep(self, **skip):
        """One pass over each volume that is due. Time that is skipped is an outage of the server."""
        self._skipped += timedelta(**skip)
        for volume_id in due_volume_ids(self.now):
            try:
                reconcile_volume(volume_id, now=self.now)
            except Conflict:
                reconcile_volume(volume_id, now=self.now)

    def wait(self, **duration):
        """Let time pass, with each pass when it is due, but no more than one a minute."""
        until = self.now + timedelta(**duration)
        while (soonest := Volume.objects.filter(due_at__lte=until).order_by("due_at").first()) is not None:
            self.sweep(seconds=max((soonest.due_at - self.now).total_seconds(), 0))
            if self.now >= until:
                return
            self._skipped += min(timedelta(seconds=50), until - self.now)
        self._skipped += max(until - self.now, timedelta())

    def sweep_and_die(self, *, at_write):
        """Kill the worker just before its nth write to a volume. Return whether it got that far."""
        writes = iter(range(10**6))

        def die(execute, sql, *rest):
            if sql.startswith('UPDATE "fleets_volume"') and next(writes) == at_write:
                raise Killed
            return execute(sql, *rest)

        try:
            with connection.execute_wrapper(die):
                self.sweep()
        except Killed:
            return True
        return False

    def add_instance(self, name="data"):
        """Return an instance in the volume's zone, and its machine."""
        instance, token = self.estate.add_host(), uuid4()
        vm = self.cloud.add_machine(backend_of(self.account).ownership_tags(token))
        assert vm.zone == self.facts(name).zone
        times = {"created_at": self.now, "checked_at": self.now}
        Launch.objects.create(
            id=token, instance=instance, account=self.account, offer_data={}, machine_id=vm.id, **times
        )
        return instance, vm

    def claim(self, instance, *names, count=1):
        """Return an allocation with the volumes, or `count` that one pass has made."""
        volume_ids = [self.facts(name).id for name in names or ["data"]]
        fields = {"instance": instance, "blocks": [], "encrypted_workload": encrypt(json.dumps({"argv": []}))}
        allocations = [Allocation(id=uuid4(), owner_id=uuid4(), **fields) for _ in range(count)]
        with atomic_changes() as changes:
            for allocation in allocations:
                claim_volumes(changes, changes.create(allocation), volume_ids)
        return allocations if count > 1 else allocations[0]

    def use(self, instance):
        allocation = self.claim(instance)
        self.sweep()
        assert self.assignment(allocation)
        return allocation

    def assignment(self, allocation):
        """What the link tells the agent of it, if anything."""
        intents = load_intent([allocation.instance_id])[allocation.instance_id]
        return as_assignments(intents).get(str(allocation.id))

    def release(self, allocation, *, force_at=None):
        """End it, and return whether it must wait."""
        Allocation.objects.filter(id=allocation.id, ending="").update(ending="exited", started_at=self.now)
        allocation.refresh_from_db()
        with atomic_changes() as changes:
            return allocation.id in release_volumes(changes, [allocation], force_at=force_at, now=self.now)


@contextmanager
def nudges():
    """Afterwards, the set holds the task and the id of each nudge that the block has sent."""
    sent = set()
    _take_nudges()
    with TestCase.captureOnCommitCallbacks(execute=True):
        yield sent
    sent.update(_take_nudges())


def _take_nudges():
    taken = [message for queue in ("fast", "slow") for message in take_messages(celery.app, queue)]
    sent = [message for message in taken if len(message) == 2]  # A sweep, left by another test, has no id.
    for message in sent:
        accept_nudge(*message)
    return sent
