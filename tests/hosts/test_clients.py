"""SSH fleets with the unmodified `dstack` command, in both versions."""

import json
import re

import pytest

from tests.hosts.checks import wait_until_clean
from tests.hosts.marks import patient
from tests.support.clients import CLIENT_VERSIONS, Client
from tests.support.fleets import SMALL, SshFleet
from tests.support.waiting import wait_until

pytestmark = patient


@pytest.fixture(params=CLIENT_VERSIONS)
def client(request, server, api, tmp_path):
    return Client(request.param, tmp_path).sign_in(server.url, api.token, api.project)


def apply_fleet(client, *hosts, status=0, **ssh_config):
    """Without `-d`, so the client waits for the hosts."""
    entries = [host if isinstance(host, str) else host.entry(inline=False) for host in hosts]
    configuration = {"type": "fleet", "name": "rack", "ssh_config": {"hosts": entries, **ssh_config}}
    (client.home / "fleet.dstack.yml").write_text(json.dumps(configuration))
    return client.cli("apply", "-f", "fleet.dstack.yml", "-y", status=status)


def run_task(client, api):
    client.apply({"name": "greet", "commands": ["echo hello from $HOME"], "resources": SMALL})
    run = api.wait(api.find("greet"))
    assert run["status"] == "done"
    return api.logs(run).decode()


def test_a_fleet_is_applied_listed_used_and_deleted(client, api, fleet, lab):
    host = lab.host()
    login = {"user": host.user, "port": host.port, **host.key.fields(inline=False)}

    apply_fleet(client, host.address, **login)
    assert fleet.instance()["status"] == "idle"
    assert re.search(r"0 .* ssh \(remote\) .* idle", client.cli("fleet"))
    assert "hello from" in run_task(client, api)

    client.cli("fleet", "delete", "rack", "-y")
    wait_until(lambda: api.post("fleets/list") == [], what="the fleet to go")
    wait_until_clean(host)


def test_applying_a_fleet_twice_changes_nothing(client, fleet, lab):
    host = lab.host(jump=lab.jump_host(), key_type="rsa-pem")
    apply_fleet(client, host)
    first = fleet.instance()

    assert "No configuration changes detected" in apply_fleet(client, host)
    assert fleet.instance()["id"] == first["id"]


def test_hosts_come_and_go_in_place_under_a_running_job(client, fleet, lab):
    busy, leaving, joining = lab.hosts(3)
    apply_fleet(client, busy, leaving)
    run = fleet.hold(instances=["rack-0"])

    apply_fleet(client, busy, joining)

    wait_until_clean(leaving)
    wait_until(lambda: sorted(row["status"] for row in fleet.instances()) == ["busy", "idle"])
    assert joining.files()
    fleet.release(run, busy)


def test_one_instance_is_deleted_by_its_number(client, fleet, lab):
    staying, leaving = lab.hosts(2)
    fleet.start(staying, leaving)

    client.cli("fleet", "delete", "rack", "-i", "1", "-y")

    wait_until_clean(leaving)
    wait_until(lambda: [(row["name"], row["status"]) for row in fleet.instances()] == [("rack-0", "idle")])


def test_the_list_shows_why_a_host_is_pending(client, fleet, lab):
    fleet.apply(lab.host(python=False))
    fleet.wait(status="pending", saying="python")

    assert re.search(r"0 .*Python.* pending", client.cli("fleet"))


def test_an_embedded_server_runs_ssh_fleets(deploy, lab, tmp_path):
    server, host = deploy("embedded"), lab.host()
    client = Client(CLIENT_VERSIONS[0], tmp_path).sign_in(server.url, server.api.token)

    apply_fleet(client, host)
    assert "hello from" in run_task(client, server.api)

    SshFleet(server.api).delete()
    wait_until_clean(host)
