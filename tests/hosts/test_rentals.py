"""Nebius, Runpod, Vast.ai and Kubernetes: a real client, server, agent and sshd, and stand-in providers."""

import json
import re
from contextlib import ExitStack
from dataclasses import dataclass

import pytest

from tests.hosts.checks import wait_for_no_machine
from tests.hosts.marks import needs_namespace
from tests.support.api import latest
from tests.support.attachments import Attachment
from tests.support.clients import CLIENT_VERSIONS, Client
from tests.support.cloud_estate import cloud_fleet
from tests.support.cloud_hosts import BARE_IMAGE, LabHosts, point_at
from tests.support.clouds import new_cloud
from tests.support.deployments import Deployment
from tests.support.lab import Lab
from tests.support.proxied import Proxied
from tests.support.servers import without_crashes
from tests.support.waiting import wait_until

pytestmark = [needs_namespace, pytest.mark.xdist_group("rentals")]

KINDS = ("nebius", "runpod", "vastai", "kubernetes")
SMALL = {"disk": "20GB.."}


@dataclass
class Site:
    server: Deployment
    clouds: dict
    client: Client

    def wait_until_nothing_is_left(self):
        for cloud in self.clouds.values():
            wait_for_no_machine(cloud, self.server.api)
            assert cloud.leftovers() == []


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rentals")
    with ExitStack() as stack:
        lab = stack.enter_context(Lab())
        clouds = {kind: stack.enter_context(new_cloud(kind, hosts=LabHosts(lab))) for kind in KINDS}
        server = Deployment.embedded(folder, local_blocks=0, metrics_seconds=1)
        stack.enter_context(point_at(server, *clouds.values()))
        for cloud in clouds.values():
            server.api.post("backends/create", cloud.config)
        for name, fields in {"pool": {"idle_duration": 0}, "cluster": {"placement": "cluster"}}.items():
            spec = cloud_fleet(name, spot_policy="auto", **fields)
            server.api.post("fleets/apply", {"plan": {"spec": spec}, "force": True})
        (folder / "home").mkdir()
        client = Client(CLIENT_VERSIONS[0], folder / "home").sign_in(server.url, server.api.token)
        yield Site(server, clouds, client)


@pytest.fixture
def site(shared_site):
    with without_crashes(shared_site.server):
        yield shared_site
    shared_site.wait_until_nothing_is_left()


def on(kind, **fields):
    return {"backends": [kind], "fleets": ["pool"], "image": "busybox", "resources": SMALL} | fields


def output_of(api, run, job=0):
    """Of a run that must succeed."""
    run = api.wait(run)
    output = api.logs(run, job).decode().replace("\r", "")
    assert run["status"] == "done", (output, latest(run, job))
    return output


def test_the_client_runs_a_task_to_done_on_each_backend(site):
    api, client = site.server.api, site.client
    (client.home / "note").write_text("sent along\n")
    for kind in KINDS:
        task = on(kind, name=kind, commands=["cat /in/note"], files=["note:/in/note"])
        assert re.search(rf"1 +{kind}", client.apply(task))
    for kind in KINDS:
        run = api.find(kind)
        assert output_of(api, run) == "sent along\n"
        assert latest(api.get(run))["job_provisioning_data"]["backend"] == kind


def test_a_job_has_its_images_environment_its_user_its_files_and_its_volume(site):
    api, client, cloud = site.server.api, site.client, site.clouds["runpod"]
    region = cloud.REGIONS[0]
    client.apply({"type": "volume", "name": "data", "backend": "runpod", "region": region, "size": "20GB"})
    (client.home / "main.txt").write_text("of the user\n")
    tell = "import json, os; print(json.dumps([os.getcwd(), os.getuid(), os.getgroups(), dict(os.environ)]))"
    commands = [
        f"python -c '{tell}'",
        "echo more >>main.txt",
        "cat main.txt $DSTACK_MPI_HOSTFILE >/dev/stdout",
    ]
    fields = {"user": "app", "env": {"PATH": "/mine:${PATH}"}, "files": ["main.txt:main.txt"]}
    client.apply(on("runpod", name="as-app", commands=commands, **fields))
    writer = api.submit(
        "pwd >/data/note", **on("runpod", volumes=["data:/data"], image=None, working_dir="~/w")
    )
    stranger = api.submit(**on("runpod", user="nobody"))
    bare = api.submit(**on("runpod", image=BARE_IMAGE))

    told, *lines = output_of(api, api.find("as-app")).splitlines()
    cwd, uid, groups, environment = json.loads(told)
    assert (cwd, uid, sorted(groups), lines[:2]) == ("/app", 1000, [44, 1000], ["of the user", "more"])
    assert (environment["FROM_IMAGE"], environment["HOME"]) == ("two\nlines", "/home/app")
    assert environment["PATH"].startswith("/mine:/opt/conda/bin:")
    given = cloud.vms[-1].environment
    assert given.keys() - environment.keys() == {"RUNPOD_API_KEY"}
    for run, cause in ((stranger, "no such `user`"), (bare, "lacks sshd and Python 3.8")):
        ended = latest(api.wait(run))
        assert ended["termination_reason"] == "creating_container_error"
        assert cause in ended["termination_reason_message"]
    output_of(api, writer)
    reader = api.submit("/data/note", **on("runpod", volumes=["data:/data"], entrypoint="cat"))
    assert output_of(api, reader) == "/root/w\n"


def test_a_service_is_proxied_attached_to_measured_and_replaced_when_outbid(site):
    api, retry = site.server.api, {"on_events": ["interruption"]}
    serve = 'exec python -c "$SOURCE" $DSTACKD_PORT'
    service = Proxied(site.server.url, api, serve, **on("vastai", spot_policy="spot", retry=retry)).ready()
    first = service.call().json["job"]
    with Attachment(api, service.run) as attachment:
        assert attachment.run('echo "$FROM_IMAGE" $PWD') == "two\nlines /app\n"
    used = wait_until(lambda: api.metrics(service.run).get("memory_usage_bytes"), what="a sample")
    assert 0 < used[0] < 100 * 2**20

    site.clouds["vastai"].interrupt(*site.clouds["vastai"].machines())
    assert latest(api.wait(service.run, "pending"))["termination_reason"] == "interrupted_by_no_capacity"
    api.wait(service.run, "running")
    assert service.ready().call().json["job"] != first
    api.stop(service.run)


@pytest.mark.parametrize("kind", ["runpod", "kubernetes"])
def test_the_nodes_of_a_task_reach_each_other(site, kind):
    api, cloud = site.server.api, site.clouds[kind]
    ask = "for node in $DSTACK_NODES_IPS; do ssh $node 'echo $DSTACK_NODE_RANK $(id -un) $PWD'; done"
    fields = {"fleets": ["cluster"], "nodes": 2, "stop_criteria": "master-done", "user": "app"}
    run = api.submit(f"if [ $DSTACK_NODE_RANK = 0 ]; then {ask}; else sleep 600; fi", **on(kind, **fields))
    assert output_of(api, run) == "0 app /app\n1 app /app\n"
    nodes = cloud.vms[-2:]
    if kind == "runpod":
        assert nodes[0].group == nodes[1].group is not None
    else:
        assert [vm.network for vm in nodes] == ["private"] * 2
