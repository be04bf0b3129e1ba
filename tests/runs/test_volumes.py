"""Where network volumes let a run go. `tests/fleets/volumes` has the volumes' own lives."""

from pathlib import Path

import pytest

from backends.actions import request_survey
from backends.surveys import survey_account
from dstackd.core.models import Allowance
from fleets.models.volumes import Volume
from tests.support.api import latest, task
from tests.support.clouds import on_every_cloud, publish_catalogue


def add_volumes(sky, *names, region=0, zone=1, **fields):
    region = sky.cloud.REGIONS[region]
    place = {
        "backend": sky.cloud.TYPE,
        "region": region.upper(),
        "availability_zone": sky.cloud.zones(region)[zone],
    }
    for name in names:
        sky.api.post(
            "volumes/create",
            {"configuration": {"type": "volume", "name": name, "size": 20, **place, **fields}},
        )
    return place["availability_zone"]


def mounted(sky, run, job=0):
    names = {str(volume.id): volume.name for volume in Volume.objects.all()}
    return {
        mount["target"]: names[mount["source"]] for mount in sky.workload(run, job)["container"]["volumes"]
    }


@on_every_cloud
def test_a_run_goes_to_its_volume_and_is_final_only_once_that_is_detached(sky, api, cloud):
    sky.apply(nodes="1..")
    sky.boot()
    zone = add_volumes(sky, "data", region=1)
    run = api.submit(volumes=["data:/data"])
    sky.settle()
    assert api.get(run)["status_message"].startswith("waiting: volume 'data'")
    sky.work(seconds=10)
    sky.boot()
    sky.work(seconds=10)
    assert (cloud.vms[1].zone, len(cloud.vms[1].volumes), mounted(sky, run)) == (zone, 1, {"/data": "data"})

    cloud.is_slow = True
    sky.end(run)
    sky.work(seconds=10)
    assert latest(api.get(run))["status"] == "terminating"
    cloud.is_slow = False
    cloud.catch_up()
    sky.work(seconds=20)
    assert (api.get(run)["status"], cloud.vms[1].volumes) == ("done", {})


def test_each_node_gets_its_own_volume_of_those_in_the_instances_region(sky, api, cloud):
    add_volumes(sky, "near-0", "near-1")
    zone = add_volumes(sky, "far-0", "far-1", region=1)
    sky.apply(placement="cluster", regions=[cloud.REGIONS[1]])
    mount = {"name": ["near-${{ dstack.node_rank }}", "far-${{dstack.job_num}}"], "path": "/data"}
    run = api.submit(nodes=2, volumes=[mount])
    sky.work(seconds=10)
    sky.boot()
    assert [mounted(sky, run, job) for job in range(2)] == [{"/data": "far-0"}, {"/data": "far-1"}]
    assert [vm.zone for vm in cloud.vms] == [zone, zone]


def test_no_second_machine_is_launched_for_a_volume_that_is_spoken_for(sky, api, cloud):
    add_volumes(sky, "data")
    sky.apply(blocks=2, resources={"gpu": 8})
    mount = {"volumes": ["data:/data"]}
    first = api.submit(**mount)
    sky.work(seconds=10)
    sharing, queued, refused = api.submit(**mount), api.submit(**mount, retry=True), api.submit(**mount)
    sky.boot()
    assert (mounted(sky, first), mounted(sky, sharing)) == ({"/data": "data"},) * 2
    assert "volume 'data' is in use" in api.get(queued)["status_message"]
    assert (latest(api.get(refused))["termination_reason"], len(cloud.vms)) == ("volume_error", 1)


def test_an_abort_forces_a_detach_that_hangs(sky, api, cloud):
    add_volumes(sky, "data")
    sky.apply()
    run = api.submit(volumes=["data:/data"])
    sky.work(seconds=10)
    sky.boot()
    sky.work(seconds=10)
    sky.start(run)
    cloud.is_slow = True
    api.stop(run)
    sky.end(run, ending="stopped")
    sky.work(seconds=20)
    assert api.get(run)["status"] == "terminating"
    api.stop(run, abort=True)
    sky.work(seconds=20)
    assert (api.get(run)["status"], cloud.vms[0].volumes) == ("terminated", {})


@pytest.mark.parametrize("beside", ["nothing", "a quota", "a queue for another fleet"])
def test_a_waiting_run_fails_when_its_volume_is_deleted(sky, api, beside):
    if beside == "a quota":
        Allowance.objects.create(project=sky.project, max_active_runs=5)
    elif beside == "a queue for another fleet":
        sky.add_host("full")
        sky.add_host("spare")
        for _ in range(2):
            api.submit(fleets=["full"], retry={"on_events": ["no-capacity"]})
    add_volumes(sky, "data")
    run = api.submit(volumes=["data:/data"], retry={"on_events": ["no-capacity"]})
    sky.work(seconds=10)
    api.post("volumes/delete", {"names": ["data"]})
    sky.work(seconds=20)
    assert (api.get(run)["status"], latest(api.get(run))["termination_reason"]) == ("failed", "volume_error")


def test_no_clean_up_takes_the_volume_that_a_machine_is_starting_for(sky, api, cloud):
    add_volumes(sky, "data", auto_cleanup_duration="1m")
    sky.apply()
    sky.work(seconds=50)
    run = api.submit(volumes=["data:/data"])
    sky.work(seconds=100)
    sky.boot()
    assert (mounted(sky, run), len(cloud.disks())) == ({"/data": "data"}, 1)


def test_an_instance_that_is_still_detaching_a_volume_gets_no_job(sky, api, cloud):
    add_volumes(sky, "data")
    sky.apply(nodes="0..1", blocks=2, resources={"gpu": 8})
    run = api.submit(volumes=["data:/data"])
    sky.work(seconds=10)
    sky.boot()
    sky.work(seconds=10)
    cloud.is_slow = True
    sky.end(run)
    other = api.submit(retry=True)
    sky.work(seconds=10)
    assert "is still detaching a volume" in api.get(other)["status_message"]


@pytest.mark.parametrize("cloud", ["gcp"], indirect=True)
def test_a_run_is_offered_no_machine_that_cannot_attach_its_volume(sky, api, cloud, settings):
    row = next(line for line in cloud.catalogue() if line.startswith(cloud.SMALL))
    rows = [*cloud.catalogue(), row.replace(cloud.SMALL, "n4-standard-2")]
    publish_catalogue(Path(settings.CATALOGUE_URL), "gcp", rows, version="20260102-1")
    request_survey(sky.account)
    survey_account(sky.account, now=sky.now)
    add_volumes(sky, "data", zone=0)
    sky.apply(instance_types=["n4-standard-2"])
    sky.work(seconds=10)
    plans = [api.plan(volumes=volumes)["job_plans"][0] for volumes in ([], ["data:/data"])]
    assert [plan["total_offers"] for plan in plans] == [1, 0]


REFUSALS = {
    "Volume 'c' does not exist": {"volumes": ["c:/c"]},
    "Volume 'a-1' does not exist": {"volumes": ["a-${{ dstack.node_rank }}:/a"], "nodes": 2},
    "only once, on one node": {"volumes": ["a-0:/a"], "nodes": 2},
    "cannot be attached together": {"volumes": ["a-0:/a", "other-zone:/b"]},
    "another backend or region": {"volumes": [{"name": ["a-0", "other-zone"], "path": "/a"}]},
}


def test_volumes_that_cannot_attach_together_are_refused_at_submit(sky, api):
    add_volumes(sky, "a-0")
    add_volumes(sky, "other-zone", zone=0)
    sky.work(seconds=10)
    for cause, fields in REFUSALS.items():
        assert cause in api.refused("runs/get_plan", {"run_spec": task(**fields)}).message
