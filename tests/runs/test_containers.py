import json

import pytest

from tests.support.api import latest


def workload(api, estate, *commands, **fields):
    run = api.submit(*commands, **fields)
    estate.settle()
    return estate.workload(run)


def test_a_container_gets_its_share_and_all_that_the_run_asks_for(api, estate):
    estate.add_host(blocks=4, gpus=4, docker=True)
    api.post("secrets/create_or_update", {"name": "hub", "value": "pa$$"})
    fields = {
        "image": "registry.test/trainer:1",
        "registry_auth": {"username": "${{ env.WHO }}", "password": "${{ secrets.hub }}"},
        "env": {"WHO": "me"},
        "user": "0:video",
        "privileged": True,
        "ports": [6006, "80:8000"],
        "volumes": ["/mnt/data:/data"],
        "resources": {"gpu": 2, "shm_size": "2GB"},
    }

    given = workload(api, estate, "train", **fields)

    assert given["container"] == {
        "image": "registry.test/trainer:1",
        "login": {"username": "me", "password": "pa$$"},
        "user": "0:video",
        "privileged": True,
        "memory_bytes": 64 * 2**30,
        "shm_bytes": 2 * 2**30,
        "volumes": [],
        "mounts": [{"source": "/mnt/data", "target": "/data"}],
        "network": "bridge",
        "ports": [6006, 8000],
    }
    assert (given["argv"][:2], given["argv"][2].splitlines()[-1]) == (["/bin/sh", "-c"], "eval train")
    assert (given["gpus"], given["gpu_vendor"]) == ([0, 1], "nvidia")
    assert "pa$$" not in json.dumps(api.post("/api/runs/list"))


def test_an_image_without_commands_runs_its_own(api, estate):
    estate.add_host(docker=True)
    run = api.post("runs/apply", {"plan": {"run_spec": {"configuration": {"type": "task", "image": "a"}}}})
    estate.settle()
    assert estate.workload(run)["argv"] == []


OWN_IMAGES = {
    "the default": ({}, "DEFAULT_IMAGE", "uv venv", False),
    "python": ({"python": "3.12"}, "DEFAULT_IMAGE", "--python 3.12", False),
    "nvcc": ({"nvcc": True}, "NVCC_IMAGE", "uv venv", False),
    "docker": ({"docker": True}, "DOCKER_IMAGE", "start-dockerd", True),
}


@pytest.mark.parametrize(("fields", "setting", "set_up", "privileged"), OWN_IMAGES.values(), ids=OWN_IMAGES)
def test_without_an_image_one_of_the_servers_is_set_up_first(
    api, estate, settings, fields, setting, set_up, privileged
):
    estate.add_host(docker=True)
    setattr(settings, setting, "the-one")
    given = workload(api, estate, "train", **fields)
    assert (given["container"]["image"], given["container"]["privileged"]) == ("the-one", privileged)
    assert given["argv"][2].index(set_up) < given["argv"][2].index("train")


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("host-when-possible", ["bridge", "host", "host"]),
        ("host-for-multinode", ["bridge", "bridge", "host"]),
        ("bridge", ["bridge", "bridge", "bridge"]),
    ],
)
def test_the_network_mode_of_a_part_a_whole_and_a_cluster(api, estate, settings, mode, expected):
    settings.NETWORK_MODE = mode
    for _ in range(4):
        estate.add_host(blocks=2, docker=True, cluster=True)
    runs = [api.submit(), api.submit(resources={"cpu": 16}), api.submit(nodes=2)]
    estate.settle()
    assert [estate.workload(run)["container"]["network"] for run in runs] == expected
    assert [latest(api.get(run))["job_runtime_data"]["network_mode"] for run in runs] == expected


def test_the_local_fleet_uses_its_engine_only_for_jobs_that_need_it(api, estate):
    estate.add_host("local", blocks=2, docker=True)
    assert workload(api, estate)["container"] is None
    assert workload(api, estate, image="a")["container"]["image"] == "a"


def test_a_job_with_an_image_passes_over_a_cheaper_host_without_an_engine(api, estate):
    estate.add_host("plain")
    estate.add_host("engines", docker=True, price=5)
    run = api.submit(image="a")
    estate.settle()
    assert api.get(run)["fleet"]["name"] == "engines"
