"""The proxy's ways to replicas on SSH hosts."""

import hashlib
import random
import time
from contextlib import closing

import psutil

from tests.hosts.marks import needs_namespace, patient
from tests.support.api import latest
from tests.support.fleets import SMALL
from tests.support.proxied import Proxied, connect
from tests.support.waiting import wait_until

pytestmark = patient


def serve(server, fleet, *commands, **fields):
    return Proxied(server.url, fleet.api, *commands, fleets=[fleet.name], resources=SMALL, **fields)


def check_traffic(service):
    body = random.Random(0).randbytes(5 * 2**20)  # Over an SSH channel's window.
    assert service.call("/", "POST", body).json["sha256"] == hashlib.sha256(body).hexdigest()
    assert len(service.call("/download?mib=5").content) == len(body)
    assert len({service.call().json["connection"] for _ in range(3)}) == 1
    assert service.raw("HTTP/1.0 200 OK\r\n\r\nto the end").content == b"to the end"
    with service.events():
        pass
    wait_until(lambda: service.seen("abandoned") == 1)


def test_a_replica_behind_a_jump_host_is_reached_without_a_relay_and_again_after_a_drop(server, fleet, lab):
    jump = lab.jump_host()
    host = lab.host(jump=jump)
    fleet.start(host)
    service = serve(server, fleet).ready()
    check_traffic(service)

    before = set(host.processes())
    with service.events(), service.events(), service.events():
        assert len(set(host.processes()) - before) < 2  # A probe may have a relay.

    jump.drop_connections()
    assert service.call().status == 200


def test_a_slow_reader_holds_the_replica_back(server, fleet, lab):
    fleet.start(lab.host())
    service, web = serve(server, fleet).ready(), psutil.Process(server.processes["web"].pid)
    before = web.memory_info().rss
    with closing(connect(server.url)) as connection:
        connection.request("GET", f"{service.prefix}/download?mib=1000", headers=service.headers())
        response = connection.getresponse()
        for _ in range(120):
            assert response.read(2**18)
            time.sleep(0.02)
        assert web.memory_info().rss - before < 25 * 2**20


@needs_namespace
def test_a_replica_in_a_container_with_a_network_of_its_own_is_reached(server, fleet, lab):
    fleet.start(lab.host(engine=True), blocks=2)
    service = serve(server, fleet, image="test/python3").ready()
    assert latest(fleet.api.get(service.run))["job_runtime_data"]["network_mode"] == "bridge"
    check_traffic(service)


def test_a_host_that_stands_still_holds_up_no_request_and_is_used_again_later(server, fleet, lab):
    hosts = lab.hosts(2)
    fleet.start(*hosts)
    service = serve(server, fleet, replicas=2).ready(2)

    hosts[0].freeze()
    try:
        # The first finds out on a kept-alive connection. The others could not be sent again.
        [survivor] = {service.call("/", method).json["job"] for method in ["GET"] * 2 + ["POST"] * 4}
    finally:
        hosts[0].thaw()
    wait_until(lambda: service.call().json["job"] != survivor)
