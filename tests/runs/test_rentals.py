"""Runs in rented containers. The provider is a stand-in, and the test plays the agents."""

from datetime import timedelta

import pytest

from backends.surveys import reconcile_stock
from dstackd.core.changes import Conflict
from fleets.models import Instance
from fleets.models.volumes import Volume
from runs import scheduler
from tests.support.api import latest, task
from tests.support.cloud_estate import cloud_fleet
from tests.support.clouds import on_clouds
from tests.support.passes import schedule_project

on_runpod, on_vast = on_clouds("runpod"), on_clouds("vastai")


def ending(api, run):
    submission = latest(api.get(run))
    return submission["termination_reason"], submission["termination_reason_message"]


def add_volume(sky, name="data", **fields):
    region = sky.cloud.REGIONS[1].lower()
    configuration = {"type": "volume", "name": name, "backend": "runpod", "region": region, "size": 20}
    sky.api.post("volumes/create", {"configuration": configuration | fields})
    sky.work()
    return sky.api.post("volumes/get", {"name": name})


def users_of(api, name="data"):
    return [it["instance"]["name"] for it in api.post("volumes/get", {"name": name})["attachments"]]


@on_runpod
def test_a_container_has_the_jobs_image_is_no_other_jobs_and_ends_with_it(sky, api, cloud):
    sky.apply(nodes="0..1", idle_duration="1d")
    api.post("secrets/create_or_update", {"name": "pull", "value": "hush"})
    login = {"username": "me", "password": "${{ secrets.pull }}"}
    run = api.submit(image="team/trainer:2", registry_auth=login, user="app", resources={"gpu": "24GB"})
    sky.settle()
    assert "hush" not in str(list(Instance.objects.values()))
    sky.work()
    (vm,) = cloud.machines()
    assert (vm.image, vm.login) == ("team/trainer:2", ("me", "hush"))

    # What it shows is its host's, or nothing.
    sky.answer(sky.instances()[0], cpus=256, gpus=0, health="failure", problems=["nvidia-smi fails."])
    sky.work()
    sky.start(run)
    workload, (instance,) = sky.workload(run), sky.instances()
    assert (workload["container"], workload["in_image"], workload["gpus"]) == (None, {"user": "app"}, [0])
    assert (instance.encrypted_rental, instance.health) == ("", "warning")
    assert latest(api.get(run))["job_runtime_data"]["cpu"] == instance.offer.hardware.cpus < 256
    assert api.plan()["job_plans"][0]["offers"] == []

    following = api.submit(image="team/trainer:2", retry=True)
    sky.end(run)
    assert (instance.id, "terminating") in Instance.objects.values_list("id", "status")
    sky.work(seconds=20)
    assert (api.get(run)["status"], api.get(following)["status"]) == ("done", "provisioning")
    assert cloud.machines() == cloud.vms[1:]

    api.stop(following)
    sky.work(seconds=20)
    assert (cloud.machines(), cloud.leftovers(), sky.statuses()) == ([], [], [])


@on_vast
def test_plans_say_why_a_container_will_not_do(sky, api):
    def fleet_plan(**fields):
        return api.post("fleets/get_plan", {"spec": cloud_fleet(**fields)})

    def why_none(spec):
        return api.post("runs/get_plan", {"run_spec": spec})["job_plans"][0]["no_offers_reason"] or ""

    assert fleet_plan()["offers"]
    assert "a fleet cannot keep" in fleet_plan(nodes="1..2")["no_offers_reason"]
    assert "a fleet cannot split" in fleet_plan(blocks="auto")["no_offers_reason"]
    sky.apply(placement="cluster")
    optional = [{"instance_path": "/cache", "path": "/cache", "optional": True}]
    assert why_none(task(volumes=optional)) == ""
    causes = {
        "`privileged` or `docker`": task(docker=True),
        "instance `volumes`": task(volumes=["/cache:/cache"]),
        "several `nodes`": task(nodes=2),
        "give `commands` or `entrypoint`": {"configuration": {"type": "task", "image": "nginx"}},
        "`min_score`": task(backend_options=[{"type": "vastai", "min_score": 10**6}]),
    }
    for cause, spec in causes.items():
        assert cause in why_none(spec)
    sky.apply(placement="cluster", backend_options=[{"type": "vastai", "min_reliability": 1}])
    assert "`min_reliability`" in why_none(task())


@on_runpod
def test_an_empty_account_shows_its_offers_and_rents_none(sky, api, cloud):
    cloud.balance = 0
    reconcile_stock(sky.account.id, now=sky.now + timedelta(hours=1))
    sky.apply()
    assert {it["availability"] for it in api.plan()["job_plans"][0]["offers"]} == {"no_balance"}
    run = api.submit()
    sky.work()
    assert ("runpod has no balance" in ending(api, run)[1], sky.instances()) == (True, [])


@on_runpod
def test_a_cluster_takes_one_volume_for_all_nodes_but_not_one_for_each(sky, api):
    def plan(name):
        fields = {"nodes": 2, "resources": {"gpu": "H100:8"}, "volumes": [f"{name}:/data"]}
        return api.plan(**fields)["job_plans"][0]

    sky.apply(placement="cluster")
    for name in ("data-0", "data-1"):
        add_volume(sky, name)
    assert plan("data-0")["offers"]
    assert plan("data-${{ dstack.node_rank }}")["offers"] == []


@on_runpod
def test_a_login_gets_its_secret_whatever_white_space_is_around_the_name(sky, api, cloud):
    sky.apply()
    api.post("secrets/create_or_update", {"name": "pull", "value": "hush"})
    api.submit(image="a", registry_auth={"username": "me", "password": "${{\tsecrets.pull\n}}"})
    sky.work()
    assert [vm.login for vm in cloud.machines()] == [("me", "hush")]


@on_runpod
def test_a_secret_that_is_gone_fails_the_job_before_anything_is_rented(sky, api, cloud):
    sky.apply()
    api.post("secrets/create_or_update", {"name": "pull", "value": "hush"})
    run = api.submit(image="a", registry_auth={"username": "me", "password": "${{ secrets.pull }}"})
    api.post("secrets/delete", {"secrets_names": ["pull"]})
    sky.work()
    assert ("Secret 'pull' does not exist" in ending(api, run)[1], sky.instances()) == (True, [])


@on_runpod
def test_a_volume_is_in_use_from_the_hold_to_the_containers_end(sky, api, cloud):
    sky.apply()
    disk_id = add_volume(sky, auto_cleanup_duration="1h")["volume_id"]
    runs = [api.submit(volumes=["data:/data"]) for _ in range(2)]
    sky.settle()
    assert users_of(api) == ["pool-0", "pool-1"]
    assert "is in use on instance 'pool-" in api.refused("volumes/delete", {"names": ["data"]}).message
    sky.boot()
    assert [(vm.region, vm.volumes) for vm in cloud.machines()] == [
        (cloud.REGIONS[1], {disk_id: "/data"})
    ] * 2
    sky.end(runs[0])
    sky.jump(hours=2)
    sky.jump(minutes=1)
    assert len(users_of(api)) == 1
    sky.end(runs[1])
    sky.work(seconds=120, every=60)
    assert (users_of(api), list(cloud.disks())) == ([], [disk_id])
    sky.jump(hours=1)
    sky.work(seconds=10)
    assert list(cloud.disks()) == []


@on_runpod
def test_jobs_take_turns_at_a_volume_that_cannot_be_shared(sky, api, cloud):
    sky.apply()
    add_volume(sky)
    Volume.objects.update(is_shared=False)
    first, second = (api.submit(volumes=["data:/data"], retry=True) for _ in range(2))
    sky.boot()
    assert (len(cloud.vms), "'data' is in use" in api.get(second)["status_message"]) == (1, True)
    cloud.fail("terminate", "server_error", times=100)
    sky.end(first)
    sky.work(seconds=60, every=60)
    assert (len(cloud.vms), "is being detached" in api.get(second)["status_message"]) == (1, True)
    cloud.mend()
    sky.work(seconds=180, every=60)
    assert cloud.machines() == cloud.vms[1:] != []


@on_runpod
def test_a_volume_that_is_deleted_during_the_pass_gets_no_container(sky, api, monkeypatch):
    def load_then_delete(*arguments, **options):
        supply = load_supplies(*arguments, **options)
        api.post("volumes/delete", {"names": ["data"]})
        return supply

    sky.apply()
    add_volume(sky)
    api.submit(volumes=["data:/data"])
    load_supplies = scheduler.load_supplies
    monkeypatch.setattr(scheduler, "load_supplies", load_then_delete)
    with pytest.raises(Conflict):
        schedule_project(sky.project.id, now=sky.now)
    assert sky.instances() == []


@on_runpod
def test_a_volume_whose_creation_got_no_answer_is_made_once(sky, cloud):
    cloud.fail("create_volume", "drop_after")
    add_volume(sky)
    sky.work(seconds=120, every=60)
    assert (Volume.objects.get().status, len(cloud.disks())) == ("active", 1)
    sky.api.post("volumes/delete", {"names": ["data"]})
    sky.work(seconds=10)
    assert list(cloud.disks()) == []


@on_clouds("kubernetes")
def test_offers_of_a_node_are_cut_down_to_the_run_unless_asked_for_whole(sky, api):
    def most_gpus(**flags):
        spec = task(":", resources={"cpu": "1..", "memory": "1GB..", "disk": "1GB.."})
        plan = api.post("runs/get_plan", {"run_spec": spec, **flags})["job_plans"][0]
        return max(len(offer["instance"]["resources"]["gpus"]) for offer in plan["offers"])

    assert most_gpus() == 0 < most_gpus(full_offers=True)
