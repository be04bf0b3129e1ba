"""From no machines to `done` and back to none: a real client, server, SDK and sshd, and a stand-in cloud."""

import re
import threading

import pytest

from tests.hosts.checks import wait_for_no_machine
from tests.hosts.marks import needs_namespace
from tests.support.api import latest
from tests.support.clients import Client, version_for
from tests.support.cloud_estate import cloud_fleet
from tests.support.waiting import wait_until

pytestmark = needs_namespace


@pytest.mark.parametrize(("kind", "mode"), [("gcp", "embedded"), ("aws", "production")])
def test_tasks_launch_machines_keep_their_data_on_a_volume_and_leave_nothing(
    deploy_with_cloud, kind, mode, tmp_path
):
    cloud, server = deploy_with_cloud(kind, mode)
    api, region = server.api, cloud.REGIONS[1]
    (tmp_path / "home").mkdir()
    client = Client(version_for(server), tmp_path / "home").sign_in(server.url, api.token)
    client.apply(
        {"type": "fleet", "name": "pool", "nodes": "0..2", "spot_policy": "auto", "idle_duration": 0}
    )
    assert re.search(rf"{kind} \({cloud.REGIONS[0]}\).*H100", client.cli("offer", "--gpu", "H100"))
    client.apply({"type": "volume", "name": "data", "backend": kind, "region": region, "size": "20GB"})
    wait_until(lambda: api.post("volumes/get", {"name": "data"})["status"] == "active", what="the volume")

    task = {"image": "busybox", "volumes": ["data:/data"]}
    shown = client.apply(task | {"name": "write", "commands": ["echo kept >/data/note"]})
    assert re.search(rf"{kind} \({region}\).*{cloud.SMALL}", shown)
    assert api.wait(api.find("write"))["status"] == "done"
    wait_for_no_machine(cloud, api)

    retry = {"on_events": ["interruption"]}
    run = api.submit("cat /data/note", "sleep 600", **task, spot_policy="spot", retry=retry)
    api.wait_for_output(run, b"kept")
    assert re.search(rf"0 .*{kind} \({region}\).* busy", client.cli("fleet"))
    cloud.interrupt(cloud.vms[1])
    assert latest(api.wait(run, "pending"))["termination_reason"] == "interrupted_by_no_capacity"
    api.stop(run)
    api.wait(run)
    wait_for_no_machine(cloud, api)
    api.post("volumes/delete", {"names": ["data"]})
    wait_until(lambda: not cloud.disks(), what="the disk's deletion")
    assert len(cloud.vms) == 2


def test_a_server_killed_in_mid_call_has_one_machine_and_a_call_that_hangs_holds_up_nobody(deploy_with_cloud):
    cloud, server = deploy_with_cloud("aws", "embedded")
    api, reached, released = server.api, threading.Semaphore(0), threading.Event()

    def hang():
        reached.release()
        released.wait(120)

    try:
        api.post("fleets/apply", {"plan": {"spec": cloud_fleet(idle_duration=0)}, "force": True})
        cloud.hook("after", "launch", hang)
        run = api.submit("echo once", image="busybox")
        assert reached.acquire(timeout=60)
        cloud.hook("before", "terminate", hang)
        server.kill()
        server.start()
        assert (api.wait(run)["status"], api.logs(run), len(cloud.vms)) == ("done", b"once\n", 1)

        assert reached.acquire(timeout=60)
        assert api.wait(api.submit(image="busybox"))["status"] == "done"
        wait_until(lambda: cloud.machines() == cloud.vms[:1], what="the second machine's end")
        server.kill()
        server.start()
        wait_for_no_machine(cloud, api)
    finally:
        released.set()
