from datetime import timedelta

import pytest

from fleets.cloud.machines import due_machine_ids, reconcile_machine
from fleets.gateways.reconciler import due_gateway_ids, reconcile_gateway
from fleets.link.channel import HostError
from fleets.models import Instance
from fleets.models.gateways import Gateway
from tests.support.gateways import gateway_file


class Gatehouse:
    """Gateways at a stand-in cloud. The test plays their keepers, whose addresses are invented."""

    def __init__(self, sky):
        self.sky, self.api, self.cloud = sky, sky.api, sky.cloud
        self.plan, self.is_away, self.requests = None, False, 0
        self.site = {"is_ready": True, "problem": "", "is_awaited": False}
        self.replica = {"is_serving": True, "problem": ""}
        self.told = {"is_ready": True, "problems": []}
        self.draining = set()

    def answer(self, _gateway_id, _instance, plan):
        if self.is_away:
            raise HostError("Nobody answers.")
        self.plan = plan
        ids = {replica["id"] for site in plan["sites"] for replica in site["replicas"]} | self.draining
        requests, self.requests = self.requests, 0
        return {
            "generation": plan["generation"],
            "sites": {site["id"]: self.site | {"requests": requests} for site in plan["sites"]},
            "replicas": dict.fromkeys(ids, self.replica),
        } | self.told

    def body(self, name="gate", *, seen=None, force=False, **fields):
        spec = {"configuration": gateway_file(self.cloud, name, **fields)}
        return {"plan": {"spec": spec, "current_resource": seen}, "force": force}

    def apply(self, name="gate", **fields):
        return self.api.post("gateways/apply", self.body(name, **fields))

    def start(self, name="gate", **fields):
        self.apply(name, **fields)
        self.boot()
        assert self.get(name)["status"] == "running"
        return Gateway.objects.existing().get(name=name)

    def get(self, name="gate"):
        return self.api.post("gateways/get", {"name": name})

    def delete(self, name="gate"):
        self.api.post("gateways/delete", {"names": [name]})

    def work(self, times=3, *, every=2):
        for _ in range(times):
            self.sky.skip(seconds=every)
            for gateway_id in due_gateway_ids(self.sky.now):
                reconcile_gateway(gateway_id, now=self.sky.now)
            for instance_id in due_machine_ids(self.sky.now + timedelta(seconds=1)):
                reconcile_machine(instance_id, now=self.sky.now + timedelta(seconds=1))

    def boot(self):
        self.work(2)
        for instance in Instance.objects.filter(status="provisioning"):
            self.sky.answer(instance)
        self.work(2)


@pytest.fixture
def house(sky, monkeypatch):
    house = Gatehouse(sky)
    monkeypatch.setattr("fleets.gateways.reconciler.call_keeper", house.answer)
    return house
