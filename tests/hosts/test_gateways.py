"""Gateways from end to end: a real client, server, nginx, certbot, pebble and sshd, and a stand-in cloud."""

import json
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from shlex import quote
from types import SimpleNamespace

import pytest

from tests.hosts.marks import needs_namespace
from tests.support.api import latest
from tests.support.clients import Client, version_for
from tests.support.cloud_hosts import point_at
from tests.support.clouds import new_cloud
from tests.support.deployments import Deployment
from tests.support.fleets import SMALL, SshFleet
from tests.support.gateways import DOMAIN, REPLICA, Authority, GatewayHosts, Visitor, gateway_file
from tests.support.services import Redis
from tests.support.waiting import wait_until

pytestmark = needs_namespace


@pytest.fixture
def start(request, lab, tmp_path):
    def start(kind, mode, *, with_acme=False, **settings):
        authority = stack.enter_context(Authority(tmp_path, lab.network.gateway)) if with_acme else None
        hosts = GatewayHosts(lab, authority)
        cloud = stack.enter_context(new_cloud(kind, hosts=hosts))
        settings |= {"acme_directory": authority.directory} if authority else {}
        if mode == "embedded":
            server = Deployment.embedded(tmp_path, **settings)
        else:
            postgres, redis = request.getfixturevalue("postgres"), stack.enter_context(Redis())
            server = Deployment.production(tmp_path, postgres, redis, local_blocks=0, **settings)
            del server.commands["worker-2"]
        stack.enter_context(point_at(server, cloud))
        stack.callback(lambda: pytest.fail(server.log()) if "Traceback" in server.log() else None)
        stack.callback(check_keepers, hosts)
        stack.callback(lambda: server.processes and print(*server.api.events(), sep="\n"))  # If it fails.
        server.api.post("backends/create", cloud.config)
        (tmp_path / "home").mkdir()
        client = Client(version_for(server), tmp_path / "home").sign_in(server.url, server.api.token)
        return SimpleNamespace(
            cloud=cloud, server=server, api=server.api, client=client, hosts=hosts, authority=authority
        )

    with ExitStack() as stack:
        yield start


def check_keepers(hosts):
    for host in hosts.gateways:
        for log in host.home.glob(".dstackd-agent/*/keeper.log"):
            assert log.read_text() == ""


def service(name, version="1", **fields):
    usual = {"type": "service", "name": name, "port": 8000, "resources": SMALL, "fleets": ["rack"]}
    env = {"VERSION": version, "RELEASE": "/tmp/release"}
    return usual | {"commands": [f"exec python3 -IS -c {quote(REPLICA)} $DSTACKD_PORT"], "env": env} | fields


def deploy(api, configuration):
    spec = {"run_name": configuration["name"], "configuration": configuration}
    return api.post("runs/apply", {"plan": {"run_spec": spec}, "force": True})


def wait_for_gateway(api, status="running", *, saying=""):
    def reached():
        gateway = api.post("gateways/get", {"name": "gate"})
        assert gateway["status"] in ("submitted", "provisioning", status), gateway
        return gateway["status"] == status and saying in (gateway["status_message"] or "") and gateway

    return wait_until(reached, timeout=60, what=f"the gateway to be {status} {saying}")


def granted(host):
    path = host.home / ".ssh/authorized_keys"
    return path.read_text().splitlines() if path.exists() else []


@contextmanager
def under_load(visitor, name):
    """Yields the answers so far. Each client keeps one connection, which a reload of nginx would close."""
    answers, stop = [], threading.Event()

    def load():
        connection = visitor.connect(name)
        while not stop.wait(0.02):
            answers.append(visitor.ask(name, "/", b"body", on=connection))

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(load) for _ in range(3)]
        try:
            yield answers
        finally:
            stop.set()
    for client in clients:
        client.result()


def test_a_service_is_served_by_https_through_a_rollout_an_outage_a_reboot_and_a_wipe(start, lab):
    world = start("gcp", "production", with_acme=True)
    api, client, server = world.api, world.client, world.server
    client.apply(gateway_file(world.cloud))
    jump = lab.jump_host()
    host = lab.host(jump=jump)
    SshFleet(api).start(host, blocks=2)
    wait_for_gateway(api)
    (machine,) = world.hosts.gateways
    assert re.search(rf"gate .*gcp.* {machine.address} +{DOMAIN} +✓ +running", client.cli("gateway", "list"))

    run = deploy(api, service("web"))
    assert run["service"]["url"] == f"https://web.{DOMAIN}"
    visitor = Visitor(machine.address, trust=world.authority.trust, token=api.token)
    headers = visitor.wait_for("web")["headers"]
    assert (headers["X-Forwarded-Proto"], "Authorization" in headers) == ("https", False)
    assert Visitor(machine.address).open("web", "/a?b").headers["Location"] == f"https://web.{DOMAIN}/a?b"
    (old_grant,) = granted(host)

    stream = visitor.open("web", "/events")
    assert stream.readline() == b"data: first\n"
    with under_load(visitor, "web") as answers:
        wait_until(lambda: answers, what="load")
        deploy(api, service("web", version="2"))
        wait_until(lambda: "Replica gets no more requests" in api.events(), what="the old replica to leave")
        wait_until(lambda: all(told["version"] == "2" for _, told in answers[-50:]), what="the new version")
        assert latest(api.get(run))["status"] == "terminating"
        (host.tmp / "release").touch()
        assert stream.read() == b"\ndata: last\n\n"
        wait_until(lambda: old_grant not in granted(host), what="the old replica's key to go")
    assert {status for status, _ in answers} == {200}
    assert (len(granted(host)), len(granted(jump))) == (1, 1)

    def serial():
        with visitor.connect("web").sock as connection:
            return connection.getpeercert()["serialNumber"]

    first_serial = serial()
    server.kill()
    assert visitor.ask("web")[0] == 200
    world.hosts.reboot(machine)
    assert visitor.wait_for("web")["version"] == "2"
    assert visitor.ask("web", Authorization="Bearer another")[0] == 403
    wait_until(lambda: serial() != first_serial, what="the certificate's renewal")

    renewed_serial = serial()
    shutil.rmtree(machine.home / ".dstackd-agent")
    server.start()
    wait_until(
        lambda: list(machine.home.glob(".dstackd-agent/*/acme/live/web.*")), timeout=60, what="a new one"
    )
    assert visitor.wait_for("web")["version"] == "2"
    assert serial() != renewed_serial

    client.cli("gateway", "delete", "-y", "gate")
    ended = api.wait(run)
    assert {latest(ended, job)["termination_reason"] for job in range(len(ended["jobs"]))} >= {
        "gateway_error"
    }
    wait_until(lambda: not api.post("gateways/list"), what="the gateway's end")
    wait_until(lambda: granted(host) == granted(jump) == [], what="the keys to go")
    assert (len(world.cloud.vms), world.cloud.machines()) == (1, [])
