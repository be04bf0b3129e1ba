import pytest

from fleets.audit.reconciler import audit_account
from fleets.capacity import load_capacity
from fleets.gateways.reconciler import due_gateway_ids
from fleets.models import Fleet, Launch
from fleets.models.audit import Orphan
from fleets.models.gateways import Gateway
from tests.support.clouds import on_every_cloud
from tests.support.gateways import DOMAIN


def acm(cloud, domain=DOMAIN):
    return {"type": "acm", "arn": cloud.add_certificate(cloud.REGIONS[0], domain)}


def orphans(house):
    audit_account(house.sky.account.id, now=house.sky.now)
    return list(Orphan.objects.values_list("kind", flat=True))


@on_every_cloud
def test_a_gateway_has_one_machine_which_only_the_audit_counts(house, api, project, cloud):
    assert house.apply()["status"] == "submitted"
    cloud.fail("launch", "drop_after")
    house.work(1)
    assert house.get()["status"] == "provisioning"
    house.boot()

    (vm,) = cloud.vms
    assert (house.get()["status"], house.get()["replicas"][0]["hostname"]) == ("running", vm.address)
    assert orphans(house) == []
    assert api.post("fleets/list") == api.post("/api/fleets/list") == api.post("/api/instances/list") == []
    assert load_capacity(project.id) == []
    assert api.refused("fleets/delete", {"names": ["gateway.gate"]}).code == "resource_not_exists"


@pytest.mark.parametrize("passes", [0, 1, 2, "all"])
def test_a_gateway_is_deleted_at_any_stage_and_leaves_nothing(house, api, cloud, passes):
    house.apply()
    house.boot() if passes == "all" else house.work(passes)
    house.delete()
    assert house.get()["status_message"] == "Being deleted."
    assert "being deleted" in api.refused("gateways/apply", house.body(force=True)).message
    house.work(4, every=30)

    assert api.refused("gateways/get", {"name": "gate"}).code == "resource_not_exists"
    assert (cloud.machines(), due_gateway_ids(house.sky.now)) == ([], [])
    assert not Launch.objects.open().exists()
    assert not Fleet.objects.existing().exists()
    assert house.apply()["default"]


def test_a_refused_launch_fails_the_gateway_with_the_providers_words(house, cloud):
    cloud.fail("launch", "quota")
    house.apply()
    house.work(4)

    assert house.get()["status"] == "failed"
    assert "LimitExceeded" in house.get()["status_message"]
    assert (cloud.machines(), due_gateway_ids(house.sky.now)) == ([], [])


def test_a_set_up_that_never_ends_fails_but_not_for_the_time_that_the_server_was_down(house, cloud):
    house.told = {"is_ready": False, "problems": ["`apt-get` failed."]}
    house.apply()
    house.boot()
    house.work(2, every=3600)
    assert (house.get()["status"], house.get()["status_message"]) == ("provisioning", "`apt-get` failed.")

    house.work(12, every=60)
    assert (house.get()["status"], cloud.machines()) == ("failed", [])
    assert house.get()["status_message"].endswith("`apt-get` failed.")


def test_a_lost_machine_is_replaced_with_pauses_while_that_fails(house, cloud):
    house.start()
    cloud.end(cloud.vms[0])
    cloud.fail("launch", "quota")
    orphans(house)
    house.work(6)
    assert (house.get()["status"], cloud.count("launch")) == ("running", 2)
    assert "is being replaced" in house.get()["status_message"]

    house.work(1, every=30)
    house.boot()
    old, new = (vm.address for vm in cloud.vms)
    assert (
        house.get()["status_message"]
        == f"Its address has changed from {old} to {new}. Point its domain there."
    )


def test_a_balancer_keeps_the_address_is_owned_and_goes_with_its_gateway(house, api, cloud):
    wrong = house.body(certificate=acm(cloud, "other.test"))
    assert DOMAIN in api.refused("gateways/apply", wrong).message
    house.apply(certificate=acm(cloud), load_balancer={"type": "alb"})
    house.boot()
    house.work()
    (hostname,) = (balancer.hostname for balancer in cloud.balancers())
    assert (house.get()["status"], house.get()["hostname"]) == ("running", hostname)
    assert (house.plan["is_balanced"], house.plan["acme"], orphans(house)) == (True, None, [])

    cloud.end(cloud.vms[0])
    orphans(house)
    house.work()
    house.boot()
    house.work()
    assert house.get()["replicas"][0]["status"] == "running"
    assert (house.get()["hostname"], house.get()["status_message"]) == (hostname, None)
    assert len(cloud.balancers()) == 1

    house.delete()
    house.work(6, every=10)
    assert (api.post("gateways/list"), cloud.balancers(), cloud.machines()) == ([], [], [])


def test_a_database_from_a_backup_catches_up_with_the_keeper(house):
    house.start()
    house.told["generation"] = 1000
    house.work(1)
    del house.told["generation"]
    house.work(1)

    assert house.plan["generation"] == Gateway.objects.get().generation == 1001
