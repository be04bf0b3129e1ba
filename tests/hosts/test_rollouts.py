"""A service is updated and moved with the real client, on SSH hosts, while somebody keeps calling it."""

import re
import threading
from contextlib import contextmanager

import pytest

from tests.hosts.marks import needs_namespace, patient
from tests.support.api import latest
from tests.support.clients import CLIENT_VERSIONS, Client
from tests.support.fleets import SMALL
from tests.support.proxied import fetch
from tests.support.researchers import Researcher
from tests.support.waiting import wait_until

pytestmark = [patient, needs_namespace]

# Not `-m http.server`, which first waits for a name server that a lab does not have.
SERVE = (
    "python3 -c 'import http.server as h, socketserver as s; s.TCPServer.allow_reuse_address = True; "
    's.ThreadingTCPServer(("", 8000), h.SimpleHTTPRequestHandler).serve_forever()\''
)
SERVICE = {
    "type": "service",
    "name": "web",
    "port": 8000,
    "auth": False,
    "resources": SMALL,
    "files": ["version:version"],
    "commands": ["grep -qv broken version", f"exec {SERVE}"],
}


@contextmanager
def calling(server, api):
    """Yields each version that has answered, in order. Any other answer fails the test."""
    versions, failures, done = [], [], threading.Event()

    def call():
        while not done.wait(0.02):
            try:
                answer = fetch(server.url, f"/proxy/services/{api.project}/web/version")
                assert answer.status == 200, answer
                versions.append(answer.content.decode())
            except Exception as error:  # noqa: BLE001
                failures.append(error)

    caller = threading.Thread(target=call)
    caller.start()
    try:
        yield versions
    finally:
        done.set()
        caller.join()
    assert failures == []


@pytest.mark.parametrize("version", CLIENT_VERSIONS)
def test_updates_good_and_bad_a_rollback_and_a_drain_fail_no_request(
    server, api, fleet, lab, tmp_path, version
):
    fleet.start(*lab.hosts(3))
    client = Client(version, tmp_path).sign_in(server.url, api.token, api.project)

    def deploy(text, replicas=2):
        (tmp_path / "version").write_text(text)
        client.apply(SERVICE | {"replicas": replicas})

    def wait_for(event):
        wait_until(lambda: any(event in each for each in api.events(within_runs=[run["id"]])), what=event)

    def busy_hosts():
        return [row for row in fleet.instances() if row["status"] == "busy"]

    deploy("one")
    run = api.find("web")
    wait_for("Replica is registered")
    wait_until(lambda: fetch(server.url, f"{run['service']['url']}version").status == 200, what="an answer")
    with calling(server, api) as versions:
        deploy("two")
        wait_for("Deployment 1 is rolled out")
        deploy("broken")
        wait_for("Rollout of deployment 2 halted")
        assert re.search(
            r"web.*rollout of deployment 2 halted: replica . exited with status 1", client.cli("ps")
        )
        assert versions[-1] == "two"
        deploy("two", replicas=1)
        wait_for("Deployment 3 is rolled out")
        api.post("runs/rollback", {"run_name": "web", "deployment_num": 0})
        wait_for("Deployment 4 is rolled out")
        wait_until(lambda: versions[-10:] == ["one"] * 10, what="the first version")

        wait_until(lambda: len(busy_hosts()) == 2, what="the last old replica to leave")
        busy, _ = busy_hosts()
        api.post("instances/drain", {"ids": [busy["id"]], "reason": "New [fan]"})
        fleet.wait(busy["instance_num"], status="idle")
        answered = len(versions)
        wait_until(lambda: len(versions) > answered + 10, what="answers from the other hosts")
        assert "Drained: New (fan)." in client.cli("fleet")
    assert set(versions) == {"one", "two"}


@pytest.mark.parametrize("version", CLIENT_VERSIONS)
def test_an_attached_service_shows_its_address_and_ends_at_its_max_duration(server, api, fleet, lab, version):
    host = lab.host()
    fleet.start(host)
    with Researcher(version) as ada:
        ada.sign_in(server.url, api.token, api.project)
        commands = [f"{SERVE}; echo never"]
        ada.write(SERVICE | {"files": [], "commands": commands, "max_duration": 15})
        console = ada.start("dstack", "apply", "-y")
        console.expect(f"/proxy/services/{api.project}/web/")
        run = api.wait(api.find("web"))
    assert latest(run)["termination_reason"] == "max_duration_exceeded"
    assert not any("http.server" in command for command in host.commands())
