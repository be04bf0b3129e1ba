"""Tasks in containers, on SSH hosts with the stand-in for Docker's engine."""

import re

from tests.hosts.checks import wait_until_clean
from tests.hosts.marks import patient
from tests.standins.docker_engine.registry import LOGIN, PRIVATE_IMAGE
from tests.support.api import latest
from tests.support.clients import CLIENT_VERSIONS, Client
from tests.support.fleets import SMALL
from tests.support.waiting import wait_until

pytestmark = patient

HOLD = "echo held; sleep 600"


def test_the_client_runs_a_private_image_on_the_host_that_can(server, api, fleet, lab, tmp_path):
    host = lab.host(engine=True)
    fleet.start(lab.host(), host)
    client = Client(CLIENT_VERSIONS[0], tmp_path).sign_in(server.url, api.token, api.project)
    api.post("secrets/create_or_update", {"name": "hub", "value": LOGIN["password"]})
    (host.tmp / "data").write_text("from the host\n")

    client.apply(
        {
            "name": "private",
            "image": f"{PRIVATE_IMAGE}:1",
            "registry_auth": {"username": "${{ env.WHO }}", "password": "${{ secrets.hub }}"},
            "env": {"WHO": LOGIN["username"]},
            "user": "app",
            "shell": "bash",
            "working_dir": "/srv/code",
            "volumes": [f"{host.machine.inside(host.tmp)}:/mnt"],
            "commands": ["cat /mnt/data -", 'echo "$(whoami) in $PWD"', "echo $DSTACK_RUN_NAME >/mnt/out"],
            "resources": SMALL,
        }
    )

    run = api.wait(api.find("private"))
    assert (run["status"], api.logs(run)) == ("done", b"from the host\napp in /srv/code\n")
    assert (host.tmp / "out").read_text() == "private\n"
    assert LOGIN["password"] not in f"{run} {api.events()} {server.log()}"

    for name in ("data", "out"):
        (host.tmp / name).unlink()
    fleet.delete()
    wait_until_clean(host)
    assert host.engine.containers() == []


def test_each_way_to_choose_an_image_runs_and_leaves_nothing(fleet, lab):
    host = lab.host(engine=True)
    fleet.start(host)

    assert fleet.run("python", python="3.10") == "Python 3.10\n"
    assert fleet.run("echo $0", image="test/app") == "/bin/sh\n"
    assert fleet.run("a b", image="test/app", entrypoint="echo -n") == "a b"
    assert fleet.run(image="test/app", commands=[]) == "entrypoint command\n"
    for fields, image, privileged, output in [
        ({"nvcc": True}, "-devel-", False, b"held\n"),
        ({"docker": True}, "/dind", True, b"dockerd started\nheld\n"),
    ]:
        run = fleet.submit(HOLD, **fields)
        fleet.api.wait_for_output(run, output)
        container = host.engine.inspect(latest(run)["id"])
        assert image in container["Config"]["Image"]
        assert container["HostConfig"]["Privileged"] == privileged
        fleet.api.stop(run)
        assert latest(fleet.api.wait(run))["termination_reason"] == "terminated_by_user"

    assert (host.engine.containers(), host.engine.volumes()) == ([], set())
    wait_until(lambda: not [path for path in host.files() if path.parent.name in ("workloads", "trash")])


def test_a_failed_pull_reaches_the_user_and_starts_no_wrong_retry(api, fleet, lab):
    host = lab.host(engine=True)
    fleet.start(host)
    causes = {
        "busybox:missing": "manifest unknown",
        PRIVATE_IMAGE: "no basic auth credentials",
        "test/disk-full": "no space left on device",
        "test/indiscreet": "has expired",  # And then a NUL, which PostgreSQL would refuse.
    }
    for image, cause in causes.items():
        run = api.wait(fleet.submit(image=image, retry={"on_events": ["no-capacity", "interruption"]}))
        [job] = run["jobs"][0]["job_submissions"]
        assert (run["status"], job["termination_reason"]) == ("failed", "creating_container_error")
        assert re.fullmatch(f"Cannot pull the image '{image}': .*{cause}\\.", job["error"])

    run = fleet.submit(image="test/slow")
    wait_until(lambda: api.get(run)["status_message"] == "pulling")
    api.stop(run)
    assert api.wait(run)["status"] == "terminated"
    assert (fleet.instance()["status"], host.engine.containers()) == ("idle", [])


def test_a_part_of_a_host_gets_limits_and_a_bridge_and_the_whole_its_network(api, fleet, lab):
    host = lab.host(engine=True)
    [instance] = fleet.start(host, blocks=2)
    hardware = instance["instance_type"]["resources"]
    serve = "echo held; while :; do nc -l -p 8000 -e echo $DSTACK_RUN_NAME; done"
    resources = SMALL | {"shm_size": "1GB"}
    parts = [fleet.submit(serve, name=name, ports=[8000], resources=resources) for name in ("one", "two")]

    cpus = []
    for run in parts:
        api.wait_for_output(run, b"held")
        runtime = latest(api.wait(run, "running"))["job_runtime_data"]
        call = ["bash", "-c", f"cat </dev/tcp/127.0.0.1/{runtime['ports']['8000']} || :"]
        assert wait_until(lambda call=call: host.run(*call)).strip() == run["run_spec"]["run_name"]
        settings = host.engine.inspect(latest(run)["id"])["HostConfig"]
        assert (runtime["network_mode"], settings["ShmSize"]) == ("bridge", 2**30)
        assert settings["Memory"] == hardware["memory_mib"] // 2 * 2**20
        cpus.append(set(settings["CpusetCpus"].split(",")))
    assert hardware["cpus"] == 1 or cpus[0].isdisjoint(cpus[1])

    api.stop(*parts, abort=True)
    for run in parts:
        api.wait(run)
    whole = SMALL | {"memory": f"{hardware['memory_mib'] * 3 // 4}MB.."}
    network = ("readlink", "/proc/self/ns/net")
    assert fleet.run(" ".join(network), resources=whole) == host.run(*network)


def test_a_reboot_loses_the_container_and_the_host_runs_the_next(api, fleet, lab):
    host = lab.host(engine=True)
    fleet.start(host)
    run = fleet.submit(HOLD, image="busybox")
    api.wait_for_output(run, b"held")

    host.reboot()

    assert latest(api.wait(run))["termination_reason"] == "instance_unreachable"
    assert fleet.run("echo again", image="busybox") == "again\n"
