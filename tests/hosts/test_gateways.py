"""Gateways from end to end: a real client, server, nginx, certbot, pebble and sshd, and a stand-in cloud."""

import asyncio
import json
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from shlex import quote
from types import SimpleNamespace

import pytest

from fleets.gateways.keeper.folder import Folder
from fleets.gateways.keeper.tunnels import Tunnel
from tests.hosts.marks import needs_namespace
from tests.support.api import latest
from tests.support.clients import Client, version_for
from tests.support.cloud_estate import cloud_fleet
from tests.support.cloud_hosts import point_at
from tests.support.clouds import new_cloud
from tests.support.fleets import SMALL, SshFleet
from tests.support.gateways import DOMAIN, REPLICA, Authority, GatewayHosts, Visitor, gateway_file
from tests.support.machines import is_alive
from tests.support.servers import new_server, without_crashes
from tests.support.waiting import wait_until

pytestmark = needs_namespace


@pytest.fixture
def start(request, lab, tmp_path):
    def start(kind, mode, *, with_acme=False, **settings):
        authority = stack.enter_context(Authority(tmp_path, lab.network.gateway)) if with_acme else None
        hosts = GatewayHosts(lab, authority)
        cloud = stack.enter_context(new_cloud(kind, hosts=hosts))
        settings |= {"acme_directory": authority.directory} if authority else {}
        settings |= {"local_blocks": 0} if mode == "production" else {}
        server = point_at(new_server(stack, mode, tmp_path, request, **settings), cloud)
        server.commands.pop("worker-2", None)
        stack.enter_context(without_crashes(server))
        stack.enter_context(server)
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


def strict_host(lab, rule):
    host = lab.host()
    with (host.folder / "run/sshd_config").open("a") as settings:
        settings.write(f"{rule}\n")
    host.reboot()
    return host


def granted(host):
    path = host.home / ".ssh/authorized_keys"
    return path.read_text().splitlines() if path.exists() else []


def check_client(client, file):
    assert "other.test" in client.cli("gateway", "update", "gate", "--set-default", "--domain", "other.test")
    client.cli("gateway", "update", "gate", "--domain", DOMAIN)
    assert json.loads(client.cli("gateway", "get", "gate", "--json"))["wildcard_domain"] == DOMAIN
    assert "No configuration changes" in client.apply(file)


def check_key_only_forwards(machine, host):
    (settings,) = machine.home.glob(".dstackd-agent/*/tunnels/*/config")
    folder = f"/home/{machine.user}/{settings.parents[2].relative_to(machine.home)}"
    ssh = f"ssh -F {settings.relative_to(settings.parents[2])}"
    tries = f"{ssh} host echo in; {ssh} jump echo in; {ssh} -W localhost:22 host; {ssh} -W localhost:22 jump"
    said = machine.run("sh", "-c", f"cd {folder}; ({tries}) 2>&1; true")
    assert ("in" in said.splitlines(), said.count("administratively prohibited")) == (False, 2), said
    own_key = "".join(host.key.path.read_text().splitlines()[2:4])
    assert own_key not in (settings.parents[2] / "plan.json").read_text().replace("\\n", "")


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
    check_client(client, gateway_file(world.cloud))

    run = deploy(api, service("web"))
    assert run["service"]["url"] == f"https://web.{DOMAIN}"
    visitor = Visitor(machine.address, trust=world.authority.trust, token=api.token)
    headers = visitor.wait_for("web")["headers"]
    assert (headers["X-Forwarded-Proto"], "Authorization" in headers) == ("https", False)
    assert Visitor(machine.address).open("web", "/a?b").headers["Location"] == f"https://web.{DOMAIN}/a?b"
    (old_grant,) = granted(host)
    check_key_only_forwards(machine, host)

    world.authority.resolve_elsewhere(f"astray.{DOMAIN}")
    astray = deploy(api, service("astray", replicas="0..1", scaling={"metric": "rps", "target": 1}))
    complaint = wait_for_gateway(api, saying=f"certificate for astray.{DOMAIN} failed")["status_message"]
    assert "connection refused" in complaint
    assert "no certificate" in Visitor(machine.address).ask("astray")[1]["detail"]
    api.stop(astray)
    api.wait(astray)
    wait_until(lambda: not wait_for_gateway(api)["status_message"], what="the complaint to go")
    wait_until(
        lambda: "no service" in str(Visitor(machine.address).ask("astray", "/x")), what="nginx's reload"
    )

    stream = visitor.open("web", "/events")
    assert stream.readline() == b"data: first\n"
    mark = len(api.events())
    with under_load(visitor, "web") as answers:
        wait_until(lambda: answers, what="load")
        deploy(api, service("web", version="2"))
        wait_until(lambda: "Replica gets no more requests" in api.events(), what="the old replica to leave")
        wait_until(lambda: all(told["version"] == "2" for _, told in answers[-50:]), what="the new version")
        assert not any("terminating -> terminated" in event for event in api.events()[mark:])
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
    (host.tmp / "release").unlink()
    stream = visitor.open("web", "/events")
    shutil.rmtree(machine.home / ".dstackd-agent")
    server.start()
    wait_until(
        lambda: list(machine.home.glob(".dstackd-agent/*/acme/live/web.*")), timeout=60, what="a new one"
    )
    assert visitor.wait_for("web")["version"] == "2"
    wait_until(lambda: serial() != renewed_serial, what="nginx to take it up")
    (host.tmp / "release").touch()
    assert stream.read().endswith(b"data: last\n\n")  # The old keeper has seen it through.

    client.cli("gateway", "delete", "-y", "gate")
    ended = api.wait(run)
    assert {latest(ended, job)["termination_reason"] for job in range(len(ended["jobs"]))} >= {
        "gateway_error"
    }
    wait_until(lambda: not api.post("gateways/list"), what="the gateway's end")
    wait_until(lambda: granted(host) == granted(jump) == [], what="the keys to go")
    assert (len(world.cloud.vms), world.cloud.machines()) == (1, [])


def test_a_gateway_outlives_a_killed_server_and_a_lost_machine_and_serves_every_kind_of_request(start, lab):
    world = start("aws", "embedded")
    api, client, cloud, server = world.api, world.client, world.cloud, world.server
    reached, released = threading.Event(), threading.Event()
    cloud.hook("after", "launch", lambda: (reached.set(), released.wait(60)))
    client.apply(gateway_file(cloud, certificate=None))
    assert reached.wait(60)
    server.kill()
    released.set()
    server.start()
    SshFleet(api).start(strict_host(lab, "PermitTTY no"), blocks=2)
    SshFleet(api, "walled").start(strict_host(lab, "AllowTcpForwarding no"))
    wait_for_gateway(api)
    assert len(cloud.vms) == 1
    check_client(client, gateway_file(cloud, certificate=None))
    visitor = Visitor(world.hosts.gateways[0].address, token=api.token)

    limits = [{"prefix": "/few", "rps": 0.02, "burst": 1, "key": {"type": "header", "header": "X-Team"}}]
    deploy(api, service("chat", replicas=2, model="tiny", probes=[], rate_limits=limits))
    local = deploy(api, service("near", fleets=["local"]))
    deploy(api, service("walled", fleets=["walled"], probes=[]))
    pool = cloud_fleet(blocks=2, idle_duration=0)
    api.post("fleets/apply", {"plan": {"spec": pool}, "force": True})
    boxed = service("boxed", fleets=["pool"], image="busybox", auth=False, replicas="0..1")
    boxed |= {"commands": ["echo boxed >/tmp/index.html", "httpd -f -p 8000 -h /tmp"]}
    boxed = deploy(
        api, boxed | {"scaling": {"metric": "rps", "target": 1}, "resources": {"cpu": 1, "memory": "1GB.."}}
    )

    visitor.wait_for("chat")
    wait_until(lambda: len({visitor.ask("chat")[1]["pid"] for _ in range(4)}) == 2, what="both replicas")
    check_tokens(api, visitor)
    check_requests(visitor)
    check_models(visitor)
    check_keeper_comes_back(world.hosts.gateways[0], visitor)
    check_choice_of_replica(visitor)

    ended = latest(api.wait(local))
    assert ended["termination_reason"] == "gateway_error"
    assert "cannot reach the local fleet" in ended["termination_reason_message"]

    wait_until(lambda: "sshd forbids forwarding" in str(api.events()), what="the walled replica's event")

    assert api.get(boxed)["status"] == "pending"
    assert Visitor(visitor.address).ask("boxed") == (200, b"boxed\n")

    cloud.end(cloud.vms[0])
    moved = wait_for_gateway(api, saying="address has changed")
    address = world.hosts.gateways[1].address
    assert f"from {visitor.address} to {address}" in moved["status_message"]
    assert re.search(rf"gate .*aws.* {address} .* running", client.cli("gateway", "list"))
    assert Visitor(address).wait_for("boxed") == b"boxed\n"


def check_tokens(api, visitor):
    token = api.post("/api/users/create", {"username": "ann", "global_role": "user"})["creds"]["token"]
    ann = Visitor(visitor.address, token=token)
    assert (Visitor(visitor.address).ask("chat")[0], ann.ask("chat")[0]) == (401, 403)
    api.post("/api/projects/main/add_members", {"members": [{"username": "ann", "project_role": "user"}]})
    assert token not in str(ann.wait_for("chat"))
    api.post("/api/users/refresh_token", {"username": "ann"})
    ann.wait_for("chat", 403)


def check_requests(visitor):
    claims = {"X_Forwarded_For": "192.0.2.1", "X_Forwarded_Proto": "https", "X_Dstackd_Site": "models"}
    _, told = visitor.ask("chat", "/a%2Fb//c?d=%20", b"x" * 20_000_000, **claims)
    assert (told["path"], told["size"]) == ("/a%2Fb//c?d=%20", 20_000_000)
    forwarded = {name: value for name, value in told["headers"].items() if name.startswith("X-")}
    own = visitor.connect("chat").sock.getsockname()[0]
    assert forwarded == {
        **dict.fromkeys(("X-Real-IP", "X-Forwarded-For"), own),
        "X-Forwarded-Host": f"chat.{DOMAIN}",
        "X-Forwarded-Proto": "http",
    }
    assert visitor.ask("nobody")[0] == 404
    assert visitor.ask("chat", **{f"Long{number}": "x" * 30_000 for number in range(3)})[0] == 200
    assert [visitor.ask("chat", "/few/1", X_Team=team)[0] for team in "aaab"] == [200, 200, 429, 200]

    connection = visitor.connect("chat")
    upgraded = visitor.open("chat", "/socket", on=connection, Upgrade="websocket", Connection="upgrade")
    assert upgraded.status == 101
    for word in (b"ping\n", b"pong\n"):
        connection.sock.sendall(word)
        assert connection.sock.recv(100) == word
    upgraded.close()
    connection.close()


def check_models(visitor):
    assert [model["id"] for model in visitor.ask("gateway", "/v1/models")[1]["data"]] == ["tiny"]
    body = json.dumps({"model": "tiny", "messages": []}).encode()
    _, told = visitor.ask("gateway", "/chat/completions", body)
    assert (told["path"], told["size"]) == ("/v1/chat/completions", len(body))
    assert visitor.token not in str(told)
    assert Visitor(visitor.address).ask("gateway", "/chat/completions", body)[0] == 401
    for body, status in ((b'{"model": "other"}', 404), (b"[]", 400), (b"\xff", 400)):
        assert visitor.ask("gateway", "/chat/completions", body)[0] == status


def check_keeper_comes_back(machine, visitor):
    tunnels = machine.select(lambda process: process.name() == "ssh")
    tunnels[0].parent().kill()
    wait_until(lambda: not any(map(is_alive, tunnels)), what="its tunnels to end")
    visitor.wait_for("chat")


def check_choice_of_replica(visitor):
    def answerers():
        return {visitor.ask("chat", "/", b"not to be repeated")[1]["pid"] for _ in range(6)}

    wait_until(lambda: len(answerers()) == 2, what="both replicas to be idle")
    with visitor.open("chat", "/events") as stream:
        assert stream.readline() == b"data: first\n"
        wait_until(lambda: len(answerers()) == 1, what="the idle replica to get all")
    wait_until(lambda: len(answerers()) == 2, what="the vanished client to free its replica")
    deaf = visitor.ask("chat", "/stop-listening")[1]["pid"]
    assert deaf not in answerers()
    visitor.ask("chat", "/stop-listening")
    status, told = visitor.ask("chat")
    assert (status, "Nothing listens" in told["detail"]) == (503, True)


def test_a_tunnel_carries_bytes_both_ways_on_this_python_too(lab, tmp_path, monkeypatch):
    """The hosts' own is older than a real gateway's, and so leaves open a stream whose writer is dropped."""
    host, folder = lab.host(), Folder(tmp_path)
    folder.create()
    monkeypatch.chdir(tmp_path)
    hop = {"hostname": host.address, "port": host.port, "user": host.user, "host_key": host.host_key.public}

    async def greet_its_sshd():
        tunnel = Tunnel(
            folder, {"id": "1", "hops": [hop], "port": host.port, "key": host.key.path.read_text()}
        )
        async with asyncio.timeout(30):
            while not tunnel.is_serving:
                await asyncio.sleep(0.02)
            line = await tunnel.open()
            line.writer.write(b"hello\r\n")
            said = await line.reader.read()
        line.close()
        return said

    assert b"Invalid SSH identification" in asyncio.run(greet_its_sshd())
